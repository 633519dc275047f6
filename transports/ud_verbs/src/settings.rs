//! The `UCX_UD_VERBS_*` settings.
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;
use std::time::Duration;

use ucs::Result;
use ucs::config::{Description, Setting, Source};

const QUEUE_LENGTHS: RangeInclusive<usize> = 8..=65536;

const TIMEOUT: Setting<Duration> = Setting::new(
    "UD_VERBS_TIMEOUT",
    "inf",
    "How long a peer may leave a message unacknowledged before its endpoint fails, even if \
     it is only stopped. A peer that has ended, and a broken path, are noticed without this.",
)
.or_named(&["UD_TIMEOUT"]);

const RECEIVES: Setting<usize> = Setting::new(
    "UD_VERBS_RX_QUEUE_LEN",
    "512",
    "The receive buffers of a worker, from 8 to 65536, each of one MTU of locked memory. A \
     datagram that finds none is lost, and sent again.",
)
.or_named(&["UD_RX_QUEUE_LEN"]);

const SENDS: Setting<usize> = Setting::new(
    "UD_VERBS_TX_QUEUE_LEN",
    "128",
    "The send buffers of a worker, from 8 to 65536, each of one MTU of locked memory.",
)
.or_named(&["UD_TX_QUEUE_LEN"]);

pub(crate) struct Settings {
    pub timeout: Duration,
    pub receives: usize,
    pub sends: usize,
}

impl Settings {
    pub(crate) const DESCRIPTIONS: [Description; 3 + uct_verbs::SETTINGS_COUNT] =
        uct_verbs::with_settings(
            &[TIMEOUT.description(), RECEIVES.description(), SENDS.description()],
            &uct_verbs::UD,
        );

    pub(crate) fn read(source: &dyn Source) -> Result<Self> {
        Ok(Self {
            timeout: TIMEOUT.read(source)?,
            receives: RECEIVES.nearest(RECEIVES.read(source)?, QUEUE_LENGTHS),
            sends: SENDS.nearest(SENDS.read(source)?, QUEUE_LENGTHS),
        })
    }
}

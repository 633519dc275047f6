//! The `UCX_RC_VERBS_*` settings, and fitting them to a device.
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use ucs::Result;
use ucs::config::{Auto, Description, Setting, Size, Source};
use uct::Capabilities;
use uct_verbs::sys::ibv_device_attr;

use crate::sender::{MAX_INLINE, MAX_PARTS};
use crate::wire;

/// The depths that a queue may have. A count of credits must fit in 16 bits.
pub(crate) const DEPTHS: RangeInclusive<usize> = 16..=32768;
pub(crate) const SEGMENTS: RangeInclusive<usize> = Capabilities::MIN_PACKED + wire::WORD..=1 << 24;

/// The most buffers in a pool, unless a setting says otherwise.
const USUAL_POOL: usize = 4096;

macro_rules! settings {
    ($($constant:ident: $type:ty = $name:literal, $default:literal, $doc:literal;)*) => {
        $(const $constant: Setting<$type> =
            Setting::new(concat!("RC_VERBS_", $name), $default, $doc)
                .or_named(&[concat!("RC_", $name), concat!("IB_", $name)]);)*

        const OWN: &[Description] = &[$($constant.description()),*];
    };
}

settings! {
    SEGMENT: Size = "SEG_SIZE", "8256",
        "The size of each send and receive buffer. A message takes 8 bytes more than its payload.";
    INLINE: Size = "TX_MIN_INLINE", "128",
        "The bytes that a request should carry inline, up to 256. The device may grant fewer.";
    SENDS: usize = "TX_QUEUE_LEN", "128", "The depth of each endpoint's send queue.";
    SIGNAL_EVERY: Auto<usize> = "TX_CQ_MODERATION", "auto",
        "Ask for a completion at least once in this many requests. 'auto', and the most, is a \
         quarter of the send queue.";
    SEND_COMPLETIONS: usize = "TX_CQ_LEN", "8192",
        "The most requests that all endpoints of a worker may have outstanding together.";
    SEND_BUFFERS: Auto<usize> = "TX_MAX_BUFS", "auto",
        "The most send buffers of a worker. 'auto' is 4096, or what a quarter of ulimit -l holds.";
    WINDOW: usize = "FC_WND_SIZE", "128",
        "The receive buffers that each peer may fill before it must wait for credits.";
    SHARES_RECEIVES: bool = "SRQ_ENABLE", "y",
        "Use a shared receive queue if the device has one. Otherwise each endpoint has its own.";
    RECEIVE_BUFFERS: Auto<usize> = "RX_QUEUE_LEN", "auto",
        "The most buffers in a shared receive queue. 'auto' is as for TX_MAX_BUFS.";
    TIMEOUT: Duration = "TIMEOUT", "1s",
        "How long the adapter waits for an acknowledgement before it sends a packet again.";
    RETRIES: usize = "RETRY_COUNT", "6",
        "How often the adapter sends a packet again before the endpoint fails, up to 7. To \
         Soft-RoCE, 7 means for ever.";
    MAX_ENDPOINTS: usize = "MAX_NUM_EPS", "256",
        "When more endpoints than this are expected, transports that scale better are preferred.";
}

pub(crate) const ALL: [Description; OWN.len() + uct_verbs::SETTINGS_COUNT] =
    uct_verbs::with_settings(OWN, &uct_verbs::RC);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub segment: usize,
    pub inline: usize,
    pub parts: usize,
    pub sends: usize,
    pub signal_every: usize,
    pub send_completions: usize,
    pub send_buffers: usize,
    pub window: usize,
    pub shares_receives: bool,
    pub receive_buffers: usize,
    /// The ACK time-out, as the exponent that `ibv_qp_attr::timeout` takes.
    pub timeout: u8,
    pub retries: u8,
    pub max_endpoints: usize,
}

impl Settings {
    pub(crate) fn read(source: &dyn Source) -> Result<Self> {
        let segment = SEGMENT.nearest(SEGMENT.read(source)?.0, SEGMENTS);
        let count = |setting: &Setting<usize>, range| {
            setting.read(source).map(|count| setting.nearest(count, range))
        };
        let many = *DEPTHS.start()..=usize::MAX;
        // The pools leave half of what may be locked to the queues and to the program's memory.
        let lockable = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX) as usize;
        let pool = |setting: &Setting<Auto<usize>>| {
            setting.read(source).map(|count| match count {
                Auto::Set(count) => setting.nearest(count, many.clone()),
                Auto::Auto => (lockable / 4 / segment).clamp(*DEPTHS.start(), USUAL_POOL),
            })
        };
        Ok(Self {
            segment,
            inline: INLINE.nearest(INLINE.read(source)?.0, 0..=MAX_INLINE),
            parts: MAX_PARTS,
            sends: count(&SENDS, DEPTHS)?,
            signal_every: match SIGNAL_EVERY.read(source)? {
                Auto::Set(count) => SIGNAL_EVERY.nearest(count, 1..=usize::MAX),
                Auto::Auto => usize::MAX,
            },
            send_completions: count(&SEND_COMPLETIONS, many.clone())?,
            send_buffers: pool(&SEND_BUFFERS)?,
            window: count(&WINDOW, DEPTHS)?,
            shares_receives: SHARES_RECEIVES.read(source)?,
            receive_buffers: pool(&RECEIVE_BUFFERS)?,
            timeout: timeout_code(TIMEOUT.read(source)?),
            retries: count(&RETRIES, 0..=7)? as u8,
            max_endpoints: count(&MAX_ENDPOINTS, 1..=usize::MAX)?,
        })
    }

    /// How long the adapter tries to send a packet.
    pub(crate) fn retry_time(&self) -> Duration {
        match self.timeout {
            0 => Duration::MAX,
            code => Duration::from_nanos(4096 << code) * (u32::from(self.retries) + 1),
        }
    }

    pub(crate) fn within(self, device: &ibv_device_attr) -> Self {
        let [parts, depth, shared_depth, completions] =
            [device.max_sge, device.max_qp_wr, device.max_srq_wr, device.max_cqe]
                .map(|limit| limit.max(0) as usize);
        let window = self.window.min(depth);
        Self {
            parts: self.parts.min(parts),
            sends: self.sends.min(depth),
            send_completions: self.send_completions.min(completions),
            window,
            shares_receives: self.shares_receives && device.max_srq > 0 && shared_depth >= window,
            receive_buffers: self.receive_buffers.min(shared_depth).min(completions).max(window),
            ..self
        }
    }
}

/// The least `n` for which 4.096 µs × 2ⁿ is no shorter than `time`, or 0 for no time-out.
fn timeout_code(time: Duration) -> u8 {
    (1..32).find(|&code| Duration::from_nanos(4096 << code) >= time).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use ucs::config::Config;

    use super::*;

    #[test]
    fn a_time_out_is_rounded_up() {
        let codes = [Duration::ZERO, Duration::from_secs(1), Duration::MAX].map(timeout_code);
        assert_eq!(codes, [1, 18, 0]);
    }

    #[test]
    fn a_value_out_of_range_becomes_the_nearest() {
        let mut config = Config::default();
        config.set("IB_TX_QUEUE_LEN", 15).set("RC_RETRY_COUNT", 8).set("IB_TX_MAX_BUFS", -1);
        let Settings { sends, retries, send_buffers, .. } = Settings::read(&config).unwrap();
        assert_eq!((sends, retries, send_buffers), (16, 7, usize::MAX));
    }
}

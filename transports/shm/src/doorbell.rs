//! The doorbell: a shared page for each interface, with a bit (a *bell*) for each endpoint. A peer
//! sets its bell when it writes to a ring that is not polled, and wakes the owner if that sleeps.

use std::sync::Arc;
use ucs::fork::Fd;
use uct::Result;

use crate::ring::Padded;
use crate::segment::Segment;
use crate::sync::{AtomicU32, AtomicU64, Ordering};
use crate::wakeup::WakeupSocket;

/// Endpoints beyond this many share bells.
pub(crate) const BELLS: u32 = 64 * 64;

pub(crate) const SIZE: usize = size_of::<Page>();

#[repr(C)]
struct Page {
    /// A bit for each word of `bells` that may have one set.
    summary: Padded<AtomicU64>,
    asleep: Padded<AtomicU32>,
    bells: [AtomicU64; 64],
}

#[derive(Debug)]
pub(crate) struct Doorbell {
    page: Segment,
    /// The name of the owner's socket.
    pub name: u64,
    /// The owner's socket, or one from which that is within reach.
    pub socket: Arc<WakeupSocket>,
}

impl Doorbell {
    pub(crate) fn new(page: &Fd, name: u64, socket: Arc<WakeupSocket>) -> Result<Self> {
        Ok(Self { page: Segment::map(page, SIZE)?, name, socket })
    }

    /// Sets a bell and wakes the owner. A peer calls this.
    pub(crate) fn ring(&self, bell: u32) {
        let (word, bit) = ((bell % BELLS / 64) as usize, bell % 64);
        self.page().bells[word].fetch_or(1 << bit, Ordering::SeqCst);
        self.page().summary.0.fetch_or(1 << word, Ordering::SeqCst);
        self.wake();
    }

    /// Wakes the owner if it sleeps. A peer calls this.
    pub(crate) fn wake(&self) {
        let asleep = &self.page().asleep.0;
        if asleep.load(Ordering::SeqCst) != 0 && asleep.swap(0, Ordering::SeqCst) != 0 {
            self.socket.wake(self.name);
        }
    }

    /// Whether any bell is set. The owner polls this.
    #[inline]
    pub(crate) fn is_rung(&self) -> bool {
        self.page().summary.0.load(Ordering::Relaxed) != 0
    }

    /// Clears and returns the bells that are set. The owner calls this.
    pub(crate) fn take_rung(&self) -> impl Iterator<Item = u32> {
        set_bits(self.page().summary.0.swap(0, Ordering::SeqCst)).flat_map(|word| {
            let bells = self.page().bells[word as usize].swap(0, Ordering::SeqCst);
            set_bits(bells).map(move |bit| word * 64 + bit)
        })
    }

    /// Asks peers to make the socket readable at their next ring or wake-up. The owner calls this.
    pub(crate) fn arm(&self) {
        self.socket.clear();
        self.page().asleep.0.store(1, Ordering::SeqCst);
    }

    #[inline]
    fn page(&self) -> &Page {
        // SAFETY: The segment is aligned and long enough, and every field is atomic.
        unsafe { &*self.page.base().cast() }
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

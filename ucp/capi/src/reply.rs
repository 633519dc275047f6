//! The endpoints that handlers are given for a reply to a peer to which the program has none.
//!
//! Nothing says when the program has finished with such an endpoint, so its address is never
//! reused. Once its connection has ended it is replaced by zeros, which every call takes for a closed
//! endpoint, and a page of zeros goes back to the kernel.

use std::{mem, ptr};

use foldhash::HashMap;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;
use ucp::Result;
use ucs::Pages;

use crate::api::ucp_ep_h;
use crate::endpoint::Endpoint;

#[derive(Default)]
pub(crate) struct ReplyEndpoints {
    /// The live endpoints, by the id of their connection.
    live: HashMap<u64, ucp_ep_h>,
    pages: Vec<Pages>,
    /// The bytes of the last page that have been handed out.
    used: usize,
    /// The number of live endpoints in each page that has any, by its address.
    counts: HashMap<usize, usize>,
    /// The number of live endpoints at which those of departed peers are next freed.
    limit: usize,
}

impl ReplyEndpoints {
    pub(crate) fn find(&self, connection: u64) -> Option<ucp_ep_h> {
        self.live.get(&connection).copied()
    }

    pub(crate) fn add(&mut self, endpoint: Endpoint) -> Result<ucp_ep_h> {
        if self.live.len() >= self.limit {
            // SAFETY: These endpoints are live.
            unsafe {
                let departed = self.live.values().copied().filter(|&ep| (*ep).has_departed());
                departed.collect::<Vec<_>>().into_iter().for_each(|ep| drop(self.remove(ep)));
            }
            self.limit = 2 * self.live.len();
        }
        if self.pages.is_empty() || self.used + size_of::<Endpoint>() > page_size() {
            self.pages.push(Pages::new(page_size(), None)?);
            self.used = 0;
        }
        let page = self.pages[self.pages.len() - 1].start();
        let ep = page.wrapping_add(self.used).cast::<Endpoint>();
        self.used += size_of::<Endpoint>();
        *self.counts.entry(page.addr()).or_default() += 1;
        self.live.insert(endpoint.inner.id(), ep);
        // SAFETY: The place is aligned, inside the page, and has never been used.
        unsafe { ep.write(endpoint) };
        Ok(ep)
    }

    /// Takes out the live endpoint `ep`, if it is one of these.
    pub(crate) unsafe fn remove(&mut self, ep: ucp_ep_h) -> Option<Endpoint> {
        let id = Some((*ep).inner.id()).filter(|&id| self.find(id) == Some(ep))?;
        self.live.remove(&id);
        let endpoint = ep.read();
        ptr::write_bytes(ep, 0, 1);
        let page = ep.map_addr(|address| address - address % page_size());
        let count = self.counts.get_mut(&page.addr())?;
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&page.addr());
            // If this fails, the page only keeps its memory.
            let _ = madvise(page.cast(), page_size(), Advice::LinuxDontNeed);
        }
        Some(endpoint)
    }
}

impl Drop for ReplyEndpoints {
    fn drop(&mut self) {
        // SAFETY: Each live endpoint lies in one of the pages, and is dropped only here.
        mem::take(&mut self.live).into_values().for_each(|ep| unsafe { ep.drop_in_place() });
    }
}

//! Receiving a tagged message of unknown size, in a way that a cancellation does not lose it.
#![forbid(unsafe_code)]

use std::pin::Pin;

use parking_lot::Mutex;
use tokio::sync::Notify;
use ucp::mode::Multi;
use ucp::{Result, TagFilter, Worker};

type Data = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

/// The messages that were still arriving when their receives were cancelled, with their tags.
#[derive(Default)]
pub struct Inbox {
    returned: Mutex<Vec<(u64, Data)>>,
    news: Notify,
}

impl Inbox {
    pub async fn receive(
        &self,
        worker: &Worker<Multi>,
        filter: TagFilter,
    ) -> Result<(u64, Vec<u8>)> {
        let message = loop {
            let news = self.news.notified();
            if let Some(message) =
                self.returned.lock().extract_if(.., |it| filter.matches(it.0)).next()
            {
                break message;
            }
            tokio::select! {
                biased;
                () = news => {}
                held = worker.next_tagged(filter) => {
                    let held = held?;
                    break (held.info().tag, Box::pin(held.into_vec()));
                }
            }
        };
        let mut arriving = ReturnOnDrop(self, Some(message));
        let (tag, data) = arriving.1.as_mut().expect("it has just been stored");
        let (tag, data) = (*tag, data.await);
        arriving.1 = None;
        Ok((tag, data?))
    }
}

struct ReturnOnDrop<'a>(&'a Inbox, Option<(u64, Data)>);

impl Drop for ReturnOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(message) = self.1.take() {
            self.0.returned.lock().push(message);
            self.0.news.notify_waiters();
        }
    }
}

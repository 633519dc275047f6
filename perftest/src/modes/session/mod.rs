//! One thread's side of a test: its buffers, its worker, and its connection to the peer.

mod dispatch;
mod memory;
mod route;
mod setup;

use std::rc::Rc;

use ucp::mode::Mode;
use ucp::{Access, Address, Endpoint, RemoteKey, Result, Worker};

use self::memory::Memory;
use self::setup::ThreadInfo;
pub(crate) use self::setup::{Placement, Setup};
use crate::base::Operation;
use crate::control::{Control, Message};
use crate::modes::driver::Driver;
use crate::ops::payload::{Mirrored, Payloads};
use crate::ops::timed::active::ReceiveState;
use crate::ops::timed::requests::Requests;
use crate::ops::waiter::Waiter;
use crate::options::ThreadMode;
use crate::report::TestRun;

/// The memory of a thread's operations. A session outlives its worker, and so every operation.
struct Session<'a> {
    setup: &'a Setup,
    info: ThreadInfo<'a>,
    requests: Requests,
    /// The state for each size so far. All are kept, since a receive may outlast its size's run.
    receive_states: Vec<Rc<ReceiveState>>,
    outgoing: Memory,
    incoming: Memory,
}

struct Peer<'a, M: Mode> {
    worker: &'a Worker<M>,
    endpoint: Endpoint<M>,
    /// The key to the peer's buffer, in one-sided tests.
    key: Option<RemoteKey>,
}

impl<'a> Session<'a> {
    /// Runs the test at each of its sizes. If either side fails, both learn why.
    fn run(setup: &'a Setup, info: ThreadInfo<'a>, control: &mut Control) -> Result<()> {
        let mut session = Self::open(setup, info).map_err(|error| control.fail(error))?;
        let builder = setup.context.worker_builder().name(format!("perftest-{}", info.thread));
        let outcome = match setup.parameters.thread_mode {
            ThreadMode::Single => builder.single().map(|it| session.run_on(&it, control)),
            ThreadMode::Serialized => {
                builder.serialized().map(|it| session.run_on(it.enter(), control))
            }
            ThreadMode::Multi => builder.multi().map(|it| session.run_on(&it, control)),
        };
        outcome.map_err(|error| control.fail(error))?
    }

    fn open(setup: &'a Setup, info: ThreadInfo<'a>) -> Result<Self> {
        let parameters = &setup.parameters;
        let inward = if parameters.test.is_atomic() { Access::all() } else { Access::WRITE };
        let outgoing = Memory::new(setup, parameters.memory[0], Access::READ)?;
        let incoming = Memory::new(setup, parameters.memory[1], inward)?;
        let requests = Requests::new(parameters.window);
        Ok(Self { setup, info, requests, receive_states: Vec::new(), outgoing, incoming })
    }

    fn run_on(&mut self, worker: &Worker<impl Mode>, control: &mut Control) -> Result<()> {
        let peer = self.connect(worker, control).map_err(|error| control.fail(error))?;
        let mut sizes = self.setup.parameters.sizes.iter();
        let outcome = sizes.try_for_each(|&size| self.drive(&peer, size, control));
        let outcome = outcome.map_err(|error| control.fail(error));
        // Abort the endpoint: nothing is in flight after the last round, or wanted after a failure.
        peer.endpoint.abort();
        outcome
    }

    fn connect<'w, M: Mode>(
        &self,
        worker: &'w Worker<M>,
        control: &mut Control,
    ) -> Result<Peer<'w, M>> {
        let test = self.setup.parameters.test;
        let exposed =
            if test.operation == Operation::Get { &self.outgoing } else { &self.incoming };
        let exposed = exposed.packed_key().filter(|_| test.is_one_sided());
        let introduction = Message::Introduction {
            address: worker.address().as_bytes().to_vec(),
            key: exposed.unwrap_or_default().to_vec(),
        };
        let Message::Introduction { address, key } = control.exchange(&introduction)? else {
            return Err(control.unexpected_message().into());
        };
        let endpoint = worker.connect(&Address::from_bytes(&address)?)?;
        let key = test.is_one_sided().then(|| endpoint.unpack_key(&key)).transpose()?;
        Ok(Peer { worker, endpoint, key })
    }

    fn drive(
        &mut self,
        peer: &Peer<'_, impl Mode>,
        size: usize,
        control: &mut Control,
    ) -> Result<()> {
        let (parameters, ThreadInfo { thread, is_oversubscribed, shared }) =
            (&self.setup.parameters, self.info);
        let route = route::agree(self.setup, peer, size, control)?;
        let buffers = [self.outgoing.as_ptr(), self.incoming.as_ptr()];
        // SAFETY: The buffers have the validated length, are aligned, and outlive the worker.
        let mut payloads = unsafe { Payloads::new(buffers, parameters, size, control.side()) }?;
        payloads.gpu =
            [&self.outgoing, &self.incoming].map(|it| it.gpu_buffer().map(Mirrored::new));
        let payloads = &payloads;
        let receive_state = &Rc::clone(
            self.receive_states.push_mut(Rc::new(ReceiveState::new(payloads, parameters))),
        );

        let waiter = Waiter::new(control, is_oversubscribed, route.wait_mode);
        let test_run = TestRun { test: parameters.test, size, route };
        let driver = Driver { parameters, payloads, waiter, test_run, thread, shared };
        match parameters.is_plain() {
            true => dispatch::drive::<true>(driver, peer, self, receive_state),
            false => dispatch::drive::<false>(driver, peer, self, receive_state),
        }
    }
}

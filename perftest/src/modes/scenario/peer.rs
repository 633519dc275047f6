//! The two sides of a scenario's traffic. Each run has a connection of its own, so that none
//! inherits another's backlog, or its place in the sequence of samples.

use std::time::Duration;

use ucp::Result;
use ucs::error;

use super::engine::SystemUnderTest;
use crate::base::{Layer, interrupt};
use crate::control::{Control, Message};
use crate::modes::session::{Placement, Setup};
use crate::ops::traffic::{
    Backend, Backoff, FlowEnd, FlowRoute, Initiator, Stopwatch, ThreadContext,
};
use crate::options::{Selection, Side, Spec};

/// The nanoseconds between checks of the control connection, each of which is a system call.
const WATCH_INTERVAL: u64 = 50_000_000;

pub(super) struct Peer<'a> {
    pub setup: &'a Setup,
    pub control: &'a mut Control,
    pub placement: &'a Placement,
}

pub(super) struct RunRoute {
    pub route: FlowRoute,
    /// Whether a `uct` test went through `ucp`, because the transport lacks its operation.
    pub is_emulated: bool,
}

pub(super) struct RemoteSystem<'a> {
    context: &'a ThreadContext,
    backend: &'a mut dyn Backend,
    initiator: Initiator<'a>,
    control: &'a mut Control,
    watch: Stopwatch,
    backoff: Backoff,
    /// The number of samples that were posted before the last restart.
    earlier: u64,
    next_check: u64,
}

pub(crate) fn respond(setup: &Setup, control: &mut Control, placement: &Placement) -> Result<()> {
    let mut peer = Peer { setup, control, placement };
    loop {
        match peer.control.expect()? {
            Message::Traffic(spec) => peer.serve(spec)?,
            Message::Finished => return Ok(()),
            _ => return Err(peer.control.unexpected_message().into()),
        }
    }
}

impl Peer<'_> {
    pub(super) fn drive(
        &mut self,
        spec: Spec,
        run: impl FnOnce(&mut RemoteSystem<'_>, RunRoute) -> Result<()>,
    ) -> Result<()> {
        self.control.send(&Message::Traffic(spec))?;
        let (context, layer) = self.connect(spec)?;
        let mut backend = context.backend(layer)?;
        self.barrier()?;
        let (Some(initiator), Some(route)) =
            (context.initiators().next(), context.routes(layer).next())
        else {
            unreachable!("the client initiates the only subflow")
        };
        let mut remote = RemoteSystem {
            context: &context,
            backend: &mut *backend,
            initiator,
            control: self.control,
            watch: Stopwatch::new(),
            backoff: Backoff::new(self.placement.is_oversubscribed),
            earlier: 0,
            next_check: 0,
        };
        run(
            &mut remote,
            RunRoute { route, is_emulated: layer != self.setup.parameters.test.layer },
        )?;
        self.barrier()
    }

    fn serve(&mut self, spec: Spec) -> Result<()> {
        let (context, layer) = self.connect(spec)?;
        let (backend, mut target) = (&mut *context.backend(layer)?, context.targets().next());
        let (watch, mut backoff, mut next_check) =
            (Stopwatch::new(), Backoff::new(self.placement.is_oversubscribed), 0);
        self.barrier()?;
        loop {
            let was_busy =
                backend.poll()? | target.as_mut().map_or(Ok(false), |it| it.serve(backend))?;
            if backoff.end_iteration(was_busy) && watch.now() >= next_check {
                next_check = watch.now() + WATCH_INTERVAL;
                match self.control.take(Duration::ZERO)? {
                    Some(Message::Ready) => return Ok(self.control.send(&Message::Ready)?),
                    Some(_) => return Err(self.control.unexpected_message().into()),
                    None => context.health()?,
                }
            }
        }
    }

    fn connect(&mut self, spec: Spec) -> Result<(ThreadContext, Layer)> {
        if self.setup.selection.as_ref().is_some_and(Selection::needs_heap) {
            return Err(error!(
                Unsupported,
                "a scenario needs a transport that carries messages (-x)"
            )
            .into());
        }
        let end = FlowEnd { is_initiator: self.control.side() == Side::Client, specs: vec![spec] };
        let mut context = ThreadContext::open(&self.setup.context, vec![end], false)?;
        let ours = context.peer_infos().next().expect("a scenario has one flow");
        let Message::PeerInfo(theirs) = self.control.exchange(&Message::PeerInfo(ours))? else {
            return Err(self.control.unexpected_message().into());
        };
        context.connect(&[theirs])?;
        let is_native = self.setup.parameters.test.layer == Layer::Transport
            && context.check_transport().is_ok();
        match self.control.exchange(&Message::Connected { is_native })? {
            Message::Connected { is_native: true } if is_native => Ok((context, Layer::Transport)),
            Message::Connected { .. } => Ok((context, Layer::Protocol)),
            _ => Err(self.control.unexpected_message().into()),
        }
    }

    fn barrier(&mut self) -> Result<()> {
        match self.control.exchange(&Message::Ready)? {
            Message::Ready => Ok(()),
            _ => Err(self.control.unexpected_message().into()),
        }
    }
}

impl SystemUnderTest for RemoteSystem<'_> {
    fn restart(&mut self) {
        (self.earlier, self.next_check) = (self.initiator.posted(), WATCH_INTERVAL);
        self.watch.start();
    }

    #[inline]
    fn start(&mut self, count: u64) -> Result<u64> {
        self.initiator.start(self.backend, count)
    }

    #[inline]
    fn poll(&mut self) -> Result<(u64, u64)> {
        let before = self.initiator.complete();
        let was_busy = self.backend.poll()?;
        self.initiator.update_completions(self.backend)?;
        self.backoff.end_iteration(was_busy || self.initiator.complete() > before);
        let now = self.watch.now();
        if now >= self.next_check {
            self.next_check = now + WATCH_INTERVAL;
            interrupt::check().and_then(|()| self.control.watch())?;
            self.context.health()?;
        }
        Ok((self.initiator.complete().saturating_sub(self.earlier), now))
    }
}

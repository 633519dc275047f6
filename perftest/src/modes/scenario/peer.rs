//! The two sides of a scenario's traffic. Each run has a connection of its own, so that none
//! inherits another's backlog, or its place in the sequence of samples.

use std::time::Duration;

use ucp::Result;
use ucs::error;

use super::engine::Subject;
use crate::base::catalog::Layer;
use crate::base::interrupt;
use crate::control::{Control, Message};
use crate::modes::session::{Setup, Venue};
use crate::ops::traffic::{End, Idler, Initiator, Station, Stopwatch, Way, Wire};
use crate::options::parameters::Side;
use crate::options::selection::Selection;
use crate::options::traffic::Spec;

/// The nanoseconds between looks at the control connection, each of which is a system call.
const WATCH_INTERVAL: u64 = 50_000_000;

/// Either side's view of the other.
pub(super) struct Peer<'a> {
    pub setup: &'a Setup,
    pub control: &'a mut Control,
    pub venue: &'a Venue,
}

/// What a run turned out to use.
pub(super) struct Connection {
    pub way: Way,
    /// Whether a `uct` test went through `ucp`, for want of its operation in the transport.
    pub is_emulated: bool,
}

pub(super) struct Remote<'a> {
    station: &'a Station,
    wire: &'a mut dyn Wire,
    initiator: Initiator<'a>,
    control: &'a mut Control,
    watch: Stopwatch,
    idler: Idler,
    /// The samples before the restart.
    earlier: u64,
    next_look: u64,
}

/// The server's side: answers one run after another.
pub(crate) fn respond(setup: &Setup, control: &mut Control, venue: &Venue) -> Result<()> {
    let mut peer = Peer { setup, control, venue };
    loop {
        match peer.control.expect()? {
            Message::Traffic(spec) => peer.serve(spec)?,
            Message::Finished => return Ok(()),
            _ => return Err(peer.control.out_of_turn().into()),
        }
    }
}

impl Peer<'_> {
    /// The client's side of one run.
    pub(super) fn drive(
        &mut self,
        spec: Spec,
        run: impl FnOnce(&mut Remote<'_>, Connection) -> Result<()>,
    ) -> Result<()> {
        self.control.send(&Message::Traffic(spec))?;
        let (station, layer) = self.connect(spec)?;
        let mut wire = station.wire(layer)?;
        self.meet()?;
        let (Some(initiator), Some(way)) =
            (station.initiators().next(), station.ways(layer).next())
        else {
            unreachable!("the station has one track, which it starts")
        };
        let mut remote = Remote {
            station: &station,
            wire: &mut *wire,
            initiator,
            control: self.control,
            watch: Stopwatch::new(),
            idler: Idler::new(self.venue.is_crowded),
            earlier: 0,
            next_look: 0,
        };
        run(
            &mut remote,
            Connection { way, is_emulated: layer != self.setup.parameters.test.layer },
        )?;
        self.meet()
    }

    fn serve(&mut self, spec: Spec) -> Result<()> {
        let (station, layer) = self.connect(spec)?;
        let (wire, mut target) = (&mut *station.wire(layer)?, station.targets().next());
        let (watch, mut idler, mut next_look) =
            (Stopwatch::new(), Idler::new(self.venue.is_crowded), 0);
        self.meet()?;
        loop {
            let was_busy = wire.poll()? | target.as_mut().map_or(Ok(false), |it| it.serve(wire))?;
            if idler.turn(was_busy) && watch.now() >= next_look {
                next_look = watch.now() + WATCH_INTERVAL;
                match self.control.take(Duration::ZERO)? {
                    Some(Message::Ready) => return Ok(self.control.send(&Message::Ready)?),
                    Some(_) => return Err(self.control.out_of_turn().into()),
                    None => station.health()?,
                }
            }
        }
    }

    fn connect(&mut self, spec: Spec) -> Result<(Station, Layer)> {
        if self.setup.selection.as_ref().is_some_and(Selection::needs_heap) {
            return Err(error!(
                Unsupported,
                "a scenario needs a transport that carries messages (-x)"
            )
            .into());
        }
        let end = End { is_initiator: self.control.side() == Side::Client, specs: vec![spec] };
        let mut station = Station::open(&self.setup.context, vec![end], false)?;
        let ours = station.cards().next().expect("the station has one flow");
        let Message::Card(theirs) = self.control.exchange(&Message::Card(ours))? else {
            return Err(self.control.out_of_turn().into());
        };
        station.connect(&[theirs])?;
        let is_native = self.setup.parameters.test.layer == Layer::Transport
            && station.check_transport().is_ok();
        match self.control.exchange(&Message::Connected { is_native })? {
            Message::Connected { is_native: true } if is_native => Ok((station, Layer::Transport)),
            Message::Connected { .. } => Ok((station, Layer::Protocol)),
            _ => Err(self.control.out_of_turn().into()),
        }
    }

    fn meet(&mut self) -> Result<()> {
        match self.control.exchange(&Message::Ready)? {
            Message::Ready => Ok(()),
            _ => Err(self.control.out_of_turn().into()),
        }
    }
}

impl Subject for Remote<'_> {
    fn restart(&mut self) {
        (self.earlier, self.next_look) = (self.initiator.posted(), WATCH_INTERVAL);
        self.watch.start();
    }

    #[inline]
    fn start(&mut self, count: u64) -> Result<u64> {
        self.initiator.start(self.wire, count)
    }

    #[inline]
    fn poll(&mut self) -> Result<(u64, u64)> {
        let before = self.initiator.complete();
        let was_busy = self.wire.poll()?;
        self.initiator.settle(self.wire)?;
        self.idler.turn(was_busy || self.initiator.complete() > before);
        let now = self.watch.now();
        if now >= self.next_look {
            self.next_look = now + WATCH_INTERVAL;
            interrupt::check().and_then(|()| self.control.watch())?;
            self.station.health()?;
        }
        Ok((self.initiator.complete().saturating_sub(self.earlier), now))
    }
}

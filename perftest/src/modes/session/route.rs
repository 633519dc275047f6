//! Finding out how a test's operations travel, and whether that suits its flags.
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;

use ucp::Result;
use ucp::mode::Mode;
use ucp::report::{Path, Protocol};
use ucs::error;

use super::{Peer, Setup};
use crate::base::{Layer, Operation};
use crate::control::{Control, Message};
use crate::options::{MemoryType, Parameters, WaitMode};
use crate::report::Route;

/// Waits for the wire-up, agrees with the peer on emulation, and returns the route at `size`.
pub(super) fn agree(
    setup: &Setup,
    peer: &Peer<'_, impl Mode>,
    size: usize,
    control: &mut Control,
) -> Result<Route> {
    let Parameters { test, unattended, sleeps, gathers, .. } = setup.parameters;
    let Path { transport, device, protocol, .. } = path(setup, peer, size)?;
    let connected = Message::Connected { is_native: !protocol.is_emulated() };
    let Message::Connected { is_native } = control.exchange(&connected)? else {
        return Err(control.unexpected_message().into());
    };
    let is_emulated = protocol.is_emulated() || !is_native;
    if unattended && is_emulated {
        return Err(error!(
            Unsupported,
            "-o is not supported here: {} is emulated on {transport}, and its target must \
             progress to carry it out",
            test.name
        )
        .into());
    }
    // A native put or atomic operation raises no event, so its target cannot sleep.
    let is_unheard = test.is_one_sided() && test.is_awaited() && !is_emulated;
    let can_sleep = test.layer == Layer::Protocol && !is_unheard;
    let wait_mode = match (unattended, sleeps && can_sleep) {
        (true, _) => WaitMode::Unattended,
        (false, true) => WaitMode::Sleeping,
        (false, false) => WaitMode::Polling,
    };
    let protocol = match (test.operation, protocol) {
        (Operation::SynchronousTag, _) => "synchronous rendezvous".to_owned(),
        // The endpoint's protocol tables describe only contiguous data.
        _ if gathers && setup.parameters.has_several_segments() => {
            "messages gathered from segments".to_owned()
        }
        (Operation::Stream, Protocol::Copied) => "copied stream".to_owned(),
        (Operation::Stream, _) => "zero-copy stream".to_owned(),
        _ => protocol.to_string(),
    };
    Ok(Route { transport, device, protocol, is_emulated, wait_mode })
}

fn path(setup: &Setup, peer: &Peer<'_, impl Mode>, size: usize) -> Result<Path> {
    let test = setup.parameters.test;
    let report = peer.endpoint.report()?;
    let plain_bytes = report.emulation.iter().find(|(sizes, _)| sizes.contains(&size));
    let mut plain_bytes = plain_bytes.expect("the ranges cover every size").1.clone();
    let mut path = match (&peer.key, test.operation) {
        // A transport's put and get take only contiguous data, so segments are emulated.
        (Some(key), _) if setup.parameters.has_several_segments() && !key.is_on_gpu() => {
            plain_bytes
        }
        (Some(key), Operation::Get) => key.get_path(size),
        (Some(key), Operation::Put) => key.put_path(size),
        (Some(key), _) => key.atomic_path(),
        (None, Operation::Stream) => {
            let is_copied = plain_bytes.protocol == Protocol::EmulatedCopy;
            plain_bytes.protocol = if is_copied { Protocol::Copied } else { Protocol::ZeroCopy };
            plain_bytes
        }
        (None, _) => {
            let lookup = |table: &[(RangeInclusive<usize>, Path)]| {
                table.iter().find(|(sizes, _)| sizes.contains(&size)).map(|(_, path)| path.clone())
            };
            let is_active =
                (test.operation, test.layer) == (Operation::ActiveMessage, Layer::Protocol);
            let active = lookup(&report.active_messages).filter(|_| is_active);
            let special = match setup.parameters.memory[0] {
                // An eager active message takes the same path from any memory.
                _ if active.as_ref().is_some_and(|it| it.protocol < Protocol::Rendezvous) => None,
                MemoryType::Host
                    if setup.parameters.user_memory || test.layer == Layer::Transport =>
                {
                    None
                }
                MemoryType::Host => lookup(&report.allocated_messages),
                _ => lookup(&report.gpu_messages),
            };
            special.or(active).unwrap_or_else(|| report.message_path(size))
        }
    };
    // A `uct` test sends on the first lane, even if ucp would pick another for this size.
    if peer.key.is_none() && test.layer == Layer::Transport {
        path.transport.clone_from(&report.lanes[0].transport);
        path.device.clone_from(&report.lanes[0].device);
    }
    match setup.selection.as_ref().map(|selection| &selection.chosen) {
        Some(chosen) if chosen.iter().all(|resource| resource.transport != path.transport) => {
            let wanted = &chosen[0];
            let rejection = report.rejections.iter().find(|it| it.transport == wanted.transport);
            let reason = rejection.map_or("the peer does not offer it", |it| &it.reason);
            Err(error!(Unreachable, "{wanted} cannot reach the peer: {reason}").into())
        }
        _ => Ok(path),
    }
}

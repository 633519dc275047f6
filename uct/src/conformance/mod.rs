//! The conformance suite: the contracts of [`transport`](crate::transport), as tests.
//!
//! A transport joins with [`conformance_suite!`](crate::conformance_suite). Each function in the
//! modules below is one rule, and panics if the transport breaks it. A rule about a feature that
//! the device does not claim checks that the operation is refused.
//!
//! The suite acts as the host, and drives the transport through its plugin table. Both ends of a
//! connection are in this process, and a socket that the transport asks for goes over loopback.
//! Whatever the rule, every event is checked: payloads, their order, their loans, the count of
//! completions, and that nothing follows a failure or a close.

pub mod crowd;
pub mod ending;
pub mod flow;
pub mod memory;
pub mod messages;
pub mod setup;
pub mod wakeup;

mod host;

use ucs::config::Config;

use crate::{Capabilities, Plugin};

/// Makes a `#[test]` of each rule, for one device of a transport.
///
/// The macro takes the entry point that [`export_plugin!`](crate::export_plugin) made, the device,
/// and any settings. The environment is not read. To run the suite twice, give each run a module.
///
/// ```ignore
/// uct::conformance_suite!(uct_tcp::uct_plugin_tcp, device = "lo");
///
/// mod small_buffers {
///     uct::conformance_suite!(uct_tcp::uct_plugin_tcp, device = "lo", UCX_TCP_SNDBUF = "64K");
/// }
/// ```
#[macro_export]
macro_rules! conformance_suite {
    ($entry:path, device = $device:expr $(, $setting:ident = $value:expr)* $(,)?) => {
        fn subject() -> $crate::conformance::Subject {
            // SAFETY: This macro takes an entry point that `export_plugin!` made.
            let plugin = unsafe { $crate::Plugin::linked($entry) }.unwrap();
            let settings = [$((stringify!($setting), $value)),*];
            $crate::conformance::Subject::new(plugin, $device, &settings)
        }

        $crate::conformance_suite! { @rules
            setup {
                capabilities_are_sane
                a_bad_setting_is_named
                descriptors_close_on_exec
                another_thread_can_connect
                messages_may_come_before_attach
                an_abandoned_handshake_harms_nothing
                damaged_parcels_are_errors
            }
            messages {
                short_sends_arrive
                packed_sends_arrive
                gathered_sends_arrive
                all_kinds_share_one_order
                a_send_over_the_limit_is_refused
                a_panic_while_packing_harms_nothing
                lent_payloads_outlast_sends
                an_unread_body_holds_later_messages_back
            }
            flow {
                a_flood_is_refused_and_nothing_is_lost
                done_needs_no_more_calls
                untracked_needs_no_more_calls
                completions_count_in_order
                progress_drains_held_sends
                arm_drains_held_sends
                flush_drains_held_sends
                after_a_flush_the_sender_may_leave
            }
            crowd {
                endpoints_are_kept_apart
                idle_endpoints_are_heard
                no_endpoint_is_starved
                the_crowd_may_shrink_and_grow
            }
            ending {
                hang_up_delivers_and_then_fails
                hang_up_needs_no_help_from_the_peer
                each_of_many_hang_ups_fails_once
                close_frees_outstanding_buffers
                close_withdraws_what_is_unreported
            }
            wakeup {
                an_idle_descriptor_is_quiet
                a_failed_endpoint_is_quiet
                a_message_wakes_the_receiver
                waiting_messages_prevent_sleep
                a_hang_up_wakes_the_host
                room_wakes_the_sender
                a_send_may_race_with_arm
                no_wakeup_is_lost_between_threads
            }
            memory {
                puts_land
                gets_fetch
                lists_move_each_block
                small_transfers_need_no_local_key
                a_notice_follows_its_data
                a_fence_orders_puts
                atomics_of_32_bits_work
                atomics_of_64_bits_work
                a_mapping_is_the_owners_memory
                ranges_are_checked
                permissions_are_checked
                a_revoked_key_fails
                damaged_keys_are_errors
                allocations_are_zeroed_and_aligned
                allocation_honours_a_fixed_address
            }
        }
    };
    (@rules $($group:ident { $($rule:ident)* })*) => {
        $(mod $group {
            $(#[test]
            fn $rule() {
                $crate::conformance::$group::$rule(&super::subject());
            })*
        })*
    };
}

/// The device under test.
#[derive(Debug)]
pub struct Subject {
    plugin: Plugin,
    device: String,
    settings: Config,
    capabilities: Capabilities,
}

impl Subject {
    /// Panics unless `plugin` has a usable `device` under `settings`, which are names and values.
    pub fn new(plugin: Plugin, device: &str, settings: &[(&str, &str)]) -> Self {
        let mut config = Config::default();
        for (name, value) in settings {
            config.set(name, value);
        }
        let devices = plugin.devices(&config).expect("listing the devices");
        let Some(found) = devices.iter().find(|found| found.name == device) else {
            let names: Vec<_> = devices.iter().map(|other| &other.name).collect();
            panic!("{} has no device {device:?}, only {names:?}", plugin.name());
        };
        let capabilities = found.capabilities.clone().expect("the device is unusable");
        Self { plugin, device: device.to_owned(), settings: config, capabilities }
    }

    fn has(&self, features: crate::Features) -> bool {
        self.capabilities.features.contains(features)
    }
}

//! The conformance suite, on `shm`.

uct::conformance_suite!(uct_shm::uct_plugin_shm, device = "memory");

mod smallest_ring {
    uct::conformance_suite!(uct_shm::uct_plugin_shm, device = "memory", UCX_SHM_RING_SIZE = "128K");
}

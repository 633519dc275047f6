//! Choosing transports and devices.

use uct::Origin;
use ucx_tests::*;

fn resources(settings: &[(&str, &str)]) -> String {
    let context = context(&[settings, &[("LOG_LEVEL", "error")]].concat()).unwrap();
    context.resources().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn refusal(settings: &[(&str, &str)]) -> String {
    context(settings).unwrap_err().to_string()
}

#[test]
fn a_checkout_loads_its_plugins_from_files() {
    let context = context(&[]).unwrap();
    assert_eq!(context.resources().len(), 4);
    for resource in context.resources() {
        let Origin::File(path) = &resource.origin else { panic!("{resource} is linked in") };
        assert!(path.ends_with(format!("libuct_{}.so", resource.transport)), "{path:?}");
    }
}

#[test]
fn settings_choose_with_no_rebuild() {
    assert_eq!(resources(&[("TLS", "sysv")]), "shm/memory");
    assert_eq!(resources(&[("TLS", "^cma")]), "self/memory shm/memory tcp/lo");
    assert_eq!(
        resources(&[("TLS", "rc_x,sm,self,cuda_copy")]),
        "cma/memory self/memory shm/memory"
    );
    assert_eq!(resources(&[("TLS", "tcp"), ("NET_DEVICES", "mlx5_0:1,lo")]), "tcp/lo");
    assert_eq!(resources(&[("NET_DEVICES", "mlx5_0:1"), ("SHM_DEVICES", "")]), "self/memory");
}

#[test]
fn nothing_usable_is_an_error_with_the_choices() {
    assert_eq!(
        refusal(&[("TLS", "tpc")]),
        "no usable transport: UCX_TLS names 'tpc', which is not available here (choose from: cma, rc_verbs, self, shm, tcp, ud_verbs)"
    );
    let device = refusal(&[("TLS", "tcp"), ("NET_DEVICES", "nope0")]);
    assert!(device.contains("UCX_NET_DEVICES names 'nope0'") && device.contains("lo"), "{device}");
    assert!(refusal(&[("TLS", "cma")]).contains("cma/memory carries no messages"));
}

#[test]
fn a_plugin_that_is_left_out_is_never_opened() {
    Child::spawn(|_| {
        let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
        let _context = context(&[("TLS", "^rc_verbs,ud_verbs")]).unwrap();
        assert!(maps().contains("libuct_tcp") && !maps().contains("verbs"));
    })
    .join();
}

#[test]
fn ordinary_spellings_work_and_others_show_the_syntax() {
    for value in ["ON", "true", "y", "0", "Off"] {
        assert!(context(&[("INSPECT", value)]).is_ok(), "{value}");
    }
    for value in ["12abc", "-1", "99999999999999999999G", ""] {
        let error = refusal(&[("MAX_OVERRUN", value)]);
        assert!(error.contains("UCX_MAX_OVERRUN") && error.contains(value), "{error}");
        assert!(error.contains("expected"), "{error}");
    }
}

#[test]
fn a_bad_value_names_its_variable_in_plugins_too() {
    for (name, value) in [
        ("RNDV_THRESH", "12abc"),
        ("SHM_RING_SIZE", "100K"),
        ("TCP_SNDBUF", "large"),
        ("TLS", "all,tcp"),
    ] {
        let error = refusal(&[(name, value)]);
        assert!(error.contains(&format!("UCX_{name}")) && error.contains(value), "{error}");
    }
}

#[test]
fn a_misplaced_word_in_a_list_matches_nothing_as_in_ucx() {
    assert_eq!(resources(&[("TLS", "^rocm,^cuda")]), resources(&[]));
    assert_eq!(resources(&[("TLS", "^cma,^tcp")]), "self/memory shm/memory tcp/lo");
    assert_eq!(resources(&[("TLS", "tcp,all,^shm")]), "tcp/lo");
    assert_eq!(resources(&[("TLS", "^all")]), resources(&[]));
}

#[test]
fn a_bad_setting_of_an_adapter_is_harmless_without_one() {
    let settings = [("IB_SL", "99"), ("RC_TIMEOUT", "soon"), ("UD_TX_QUEUE_LEN", "long")];
    assert_eq!(resources(&settings), resources(&[]));
}

#[test]
fn only_a_real_mistake_draws_a_warning() {
    Child::spawn(|_| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let logged = |settings: &[(&str, &str)]| {
            context(&[settings, &[("LOG_FILE", log.path().to_str().unwrap())]].concat()).unwrap();
            std::fs::read_to_string(log.path()).unwrap()
        };
        let usual = [("RNDV_THRESH", "-1"), ("KEEPALIVE_INTERVAL", "auto"), ("PROTO_INFO", "*x*")];
        assert_eq!(logged(&usual), "");
        assert_eq!(logged(&[("TLS", "tcp,cuda"), ("WARN_INVALID_CONFIG", "n")]), "");
        assert!(logged(&[("TLS", "tcp,cuda")]).contains("UCX_TLS names 'cuda'"));
        assert!(logged(&[("NUM_EPS", "12 peers")]).contains("using \"12\" for UCX_NUM_EPS"));
        assert!(logged(&[("ATOMIC_MODE", "device")]).contains("the processor does them"));
    })
    .join();
}

#[test]
fn a_bad_plugin_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["libuct_junk.so", "libuct_shm.so"] {
        std::fs::write(folder.path().join(name), "not a library").unwrap();
    }
    let settings = [
        ("PLUGIN_PATH", folder.path().to_str().unwrap()),
        ("TLS", "junk,posix"),
        ("LOG_LEVEL", "error"),
    ];
    assert_eq!(resources(&settings), "shm/memory");
    let context = context(&settings).unwrap();
    let junk = context.rejections().iter().find(|rejection| rejection.transport == "junk").unwrap();
    assert!(junk.reason.contains("libuct_junk.so"), "{junk}");
}

#[test]
fn with_every_transport_the_nearest_is_chosen() {
    let context = context(&[]).unwrap();
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let lanes = |to: &ucp::Worker| {
        let report = a.connect(to.address()).unwrap().report().unwrap();
        report.lanes.into_iter().map(|lane| lane.transport).collect::<Vec<_>>()
    };
    assert_eq!(lanes(&a), ["self"]);
    assert_eq!(lanes(&b), ["shm", "cma"]);
}

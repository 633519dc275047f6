//! The properties of this machine that a section of `ucx.conf` can depend on, by UCX's names.

use std::env::consts::ARCH;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

const UNKNOWN: &str = "unknown";

const PROPERTIES: [(&str, Property); 3] = [
    ("CPU vendor", Property::CpuVendor),
    ("CPU model", Property::CpuModel),
    ("Product name", Property::ProductName),
];

/// Each property that a section of `ucx.conf` can depend on, with its value on this machine.
pub fn machine() -> impl Iterator<Item = (&'static str, String)> {
    PROPERTIES.into_iter().map(|(name, property)| (name, property.of_this_machine()))
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Property {
    CpuVendor,
    CpuModel,
    ProductName,
}

impl Property {
    pub(super) fn named(name: &str) -> Option<Self> {
        let name = &name.split_whitespace().collect::<Vec<_>>().join(" ");
        let known = PROPERTIES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        known.map(|(_, property)| property)
    }

    pub(super) fn names() -> String {
        PROPERTIES.map(|(name, _)| name).join(", ")
    }

    pub(super) fn of_this_machine(self) -> String {
        match self {
            Self::CpuVendor => identify(ARCH, &first_processor()).0.to_owned(),
            Self::CpuModel => identify(ARCH, &first_processor()).1.to_owned(),
            Self::ProductName => fs::read_to_string("/sys/devices/virtual/dmi/id/product_name")
                .map_or_else(|_| UNKNOWN.to_owned(), |name| name.trim().to_owned()),
        }
    }
}

/// The first paragraph of `/proc/cpuinfo`. Reading all of it is slow on a large machine.
fn first_processor() -> String {
    let Ok(file) = File::open("/proc/cpuinfo") else { return String::new() };
    let lines = BufReader::new(file).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

fn identify(architecture: &str, cpuinfo: &str) -> (&'static str, &'static str) {
    let field = |name| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let number = |name| field(name).parse().unwrap_or(u32::MAX);
    match architecture {
        "x86_64" => identify_x86(field("vendor_id"), number("cpu family"), number("model")),
        "aarch64" => match (field("CPU implementer"), field("CPU part")) {
            ("0x41", "0xd4f") => ("Nvidia", "Grace"),
            ("0x4e", "0x010") => ("Nvidia", "Vera"),
            ("0x46", "0x001") => ("Fujitsu ARM", "FUJITSU-A64FX"),
            ("0x46", "0x003") => ("Fujitsu ARM", "FUJITSU-MONAKA"),
            _ => ("Generic ARM", "ARM 64-bit"),
        },
        "powerpc64" => ("Generic PPC", UNKNOWN),
        "riscv64" => ("Generic RV64G", "RV64G"),
        _ => (UNKNOWN, UNKNOWN),
    }
}

fn identify_x86(vendor: &str, family: u32, model: u32) -> (&'static str, &'static str) {
    let vendor = match vendor {
        "GenuineIntel" => "Intel",
        "AuthenticAMD" => "AMD",
        "CentaurHauls" | "Shanghai" => "Zhaoxin",
        _ => UNKNOWN,
    };
    let model = match (vendor, family, model) {
        ("Intel", 6, 0x1a | 0x1e | 0x1f | 0x2e) => "Nehalem",
        ("Intel", 6, 0x25 | 0x2c | 0x2f) => "Westmere",
        ("Intel", 6, 0x2a | 0x2d) => "SandyBridge",
        ("Intel", 6, 0x3a | 0x3e) => "IvyBridge",
        ("Intel", 6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        ("Intel", 6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        ("Intel", 6, 0x4e | 0x55 | 0x5e) => "Skylake",
        ("Intel", 6, 0x6a | 0x6c | 0x7e) => "Icelake",
        ("Intel", 6, 0xcf) => "Emerald Rapids",
        ("AMD", 0x17, 0x00..=0x2f) => "Naples",
        ("AMD", 0x17, 0x31) => "Rome",
        ("AMD", 0x19, 0x00..=0x0f) => "Milan",
        ("AMD", 0x19, 0x10..=0x1f) => "Genoa",
        ("AMD", 0x1a, 0x00..=0x1f) => "Turin",
        ("Zhaoxin", 6, 0x0f) => "Zhangjiang",
        ("Zhaoxin", 7, 0x1b) => "Wudaokou",
        ("Zhaoxin", 7, 0x3b) => "Lujiazui",
        _ => UNKNOWN,
    };
    (vendor, model)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processors_are_named_from_cpuinfo() {
        let epyc =
            "vendor_id\t: AuthenticAMD\ncpu family\t: 26\nmodel name\t: EPYC\nmodel\t\t: 2\n";
        assert_eq!(identify("x86_64", epyc), ("AMD", "Turin"));
        let a64fx = "CPU implementer\t: 0x46\nCPU part\t: 0x001\n";
        assert_eq!(identify("aarch64", a64fx), ("Fujitsu ARM", "FUJITSU-A64FX"));
        assert_eq!(identify("x86_64", ""), (UNKNOWN, UNKNOWN));
    }
}

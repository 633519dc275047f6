//! The lists that choose transports (`UCX_TLS`) and devices (`UCX_NET_DEVICES` and its siblings).
#![forbid(unsafe_code)]

use std::fmt;

use ucs::config::Value;

/// UCX's names for groups of transports. Members that nobody has written stay listed, so that a
/// plugin of that name joins its group.
const ALIASES: &[(&[&str], &[&str])] = &[
    (&["posix", "sysv"], &["shm"]),
    (&["mm"], &["shm", "xpmem"]),
    (&["sm", "shm"], &["shm", "xpmem", "knem", "cma"]),
    (&["rc_v"], &["rc_verbs"]),
    (&["rc_x"], &["rc_mlx5"]),
    (&["rc"], &["rc_verbs", "rc_mlx5"]),
    (&["ud_v"], &["ud_verbs"]),
    (&["ud_x"], &["ud_mlx5"]),
    (&["ud"], &["ud_verbs", "ud_mlx5"]),
    (&["dc", "dc_x"], &["dc_mlx5"]),
    (
        &["ib"],
        &["rc_verbs", "rc_mlx5", "ud_verbs", "ud_mlx5", "dc_mlx5", "gga_mlx5", "srd", "rc_gda"],
    ),
    (&["cuda"], &["cuda_copy", "cuda_ipc", "gdr_copy"]),
    (&["rocm"], &["rocm_copy", "rocm_ipc", "rocm_gdr"]),
    (&["ze"], &["ze_copy", "ze_ipc", "ze_gdr"]),
    (&["ugni"], &["ugni_smsg", "ugni_rdma"]),
    (&["gga"], &["gga_mlx5"]),
    (&["gaudi"], &["gaudi_gdr"]),
];

/// The transports of UCX and of its older releases that are in no group.
const OTHERS: &[&str] = &["self", "tcp", "cm", "rdmacm", "sockcm", "ugni_udt"];

/// Transports that only UCX has, each with the one of ours that serves the same hardware. Asking
/// for theirs allows ours, so that a cluster's setting keeps its network. Leaving theirs out does not
/// touch ours.
const SUBSTITUTES: &[(&str, &str)] = &[
    ("rc_mlx5", "rc_verbs"),
    ("dc_mlx5", "rc_verbs"),
    ("dc_mlx5", "ud_verbs"),
    ("ud_mlx5", "ud_verbs"),
    ("srd", "ud_verbs"),
    ("xpmem", "shm"),
    ("knem", "cma"),
];

/// The value of `UCX_TLS`.
#[derive(Clone, Debug)]
pub struct Transports(List);

impl Transports {
    /// Whether the transport called `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        // `NAME:aux` is about UCX's bootstrap, which here is the control connection's work.
        self.0.allows(|item| !item.ends_with(":aux") && self.covers(item, name))
    }

    /// Whether the list has a `^`, and names the transport called `name`.
    pub fn excludes(&self, name: &str) -> bool {
        self.0.negated && !self.allows(name)
    }

    /// The items that ask for something which is not among `present`.
    pub fn absent<'a>(&'a self, present: &'a [&str]) -> impl Iterator<Item = &'a str> {
        self.0.absent(|item| {
            let item = item.strip_suffix(":aux").unwrap_or(item);
            present.iter().any(|name| self.covers(item, name))
        })
    }

    /// The items after a `^` that name no transport of ours, of UCX's or among `present`, each with
    /// the name that was probably meant.
    pub fn misspelt<'a>(&'a self, present: &[&'a str]) -> Vec<(&'a str, Option<&'a str>)> {
        let of_ucx = ALIASES.iter().flat_map(|(aliases, members)| aliases.iter().chain(*members));
        let known: Vec<_> = present.iter().chain(of_ucx).chain(OTHERS).copied().collect();
        let names =
            self.0.excluded().map(|it| it.trim_start_matches('\\').trim_end_matches(":aux"));
        let unknown = names.filter(|name| !known.contains(name));
        unknown.map(|name| (name, ucs::suggest(name, known.iter().copied()))).collect()
    }

    fn covers(&self, item: &str, name: &str) -> bool {
        let substitutes = |&(theirs, ours): &_| ours == name && names_transport(item, theirs);
        names_transport(item, name) || (!self.0.negated && SUBSTITUTES.iter().any(substitutes))
    }
}

fn names_transport(item: &str, name: &str) -> bool {
    if let Some(exact) = item.strip_prefix('\\') {
        // To UCX these two are transports, and not aliases.
        return exact == name || (name == "shm" && ["posix", "sysv"].contains(&exact));
    }
    item == name
        || ALIASES
            .iter()
            .any(|(aliases, members)| aliases.contains(&item) && members.contains(&name))
}

impl Value for Transports {
    const SYNTAX: &'static str =
        "'all', a comma-separated list of transports, or ^ and a list of those to leave out";

    fn parse(text: &str) -> Result<Self, String> {
        List::parse(text).map(Self)
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The value of `UCX_NET_DEVICES` or one of its siblings.
#[derive(Clone, Debug)]
pub struct Devices(List);

impl Devices {
    /// Whether the device called `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        self.0.allows(|item| names_device(item, name))
    }

    /// The items that ask for something which is not among `present`.
    pub fn absent<'a>(&'a self, present: &'a [&str]) -> impl Iterator<Item = &'a str> {
        self.0.absent(|item| present.iter().any(|name| names_device(item, name)))
    }

    /// The items after a `^` that look like a misspelt device among `present`, each with that device.
    /// One setting serves hosts with different devices, so another number or name is no mistake.
    pub fn misspelt<'a>(&'a self, present: &[&'a str]) -> Vec<(&'a str, Option<&'a str>)> {
        let letters = |name: &str| name.replace(|it: char| !it.is_alphabetic(), "");
        let names = present.iter().flat_map(|name| [name, name.split(':').next().unwrap_or(name)]);
        let near = |item: &'a str| {
            let is_known = names.clone().any(|name| letters(name) == letters(item));
            Some((item, Some(ucs::suggest(item, names.clone()).filter(|_| !is_known)?)))
        };
        self.0.excluded().filter_map(near).collect()
    }
}

/// `mlx5_0` names every port of that device, and `mlx5_[0-3]:1` a port of four devices.
fn names_device(item: &str, name: &str) -> bool {
    matches_ranges(item, name)
        || name.rsplit_once(':').is_some_and(|(device, _)| matches_ranges(item, device))
}

fn matches_ranges(pattern: &str, name: &str) -> bool {
    let ranged = || {
        let (before, rest) = pattern.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (low, high) = range.split_once('-')?;
        let name = name.strip_prefix(before)?;
        let (number, rest) = name.split_at(name.bytes().take_while(u8::is_ascii_digit).count());
        let range = low.parse::<u64>().ok()?..=high.parse().ok()?;
        Some(range.contains(&number.parse().ok()?) && matches_ranges(after, rest))
    };
    pattern == name || ranged() == Some(true)
}

impl Value for Devices {
    const SYNTAX: &'static str = "'all', a comma-separated list of devices (eth0, mlx5_0:1, \
                                  mlx5_[0-3]), or ^ and a list of those to leave out";

    fn parse(text: &str) -> Result<Self, String> {
        List::parse(text).map(Self)
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// `all` is the negated, empty list.
#[derive(Clone, Debug)]
struct List {
    negated: bool,
    items: Vec<String>,
}

impl List {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self { negated: true, items: Vec::new() });
        }
        let list = text.strip_prefix('^');
        let items = list.unwrap_or(text).split(',').map(str::trim).filter(|item| !item.is_empty());
        let items: Vec<_> = items.map(str::to_owned).collect();
        if items.iter().any(|item| item.eq_ignore_ascii_case("all")) {
            return Err("'all' must stand alone".to_owned());
        }
        if items.iter().any(|item| item.starts_with('^')) {
            return Err("^ goes once, before the whole list".to_owned());
        }
        if let Some(item) = items.iter().find(|item| item.contains(char::is_control)) {
            return Err(format!("{item:?} is not a name"));
        }
        Ok(Self { negated: list.is_some(), items })
    }

    fn allows(&self, names_it: impl Fn(&str) -> bool) -> bool {
        self.items.iter().any(|item| names_it(item)) != self.negated
    }

    fn excluded(&self) -> impl Iterator<Item = &str> {
        self.items.iter().map(String::as_str).filter(|_| self.negated)
    }

    /// Leaving out what is not there is no mistake, so nothing in a negated list counts as absent.
    fn absent(&self, is_present: impl Fn(&str) -> bool) -> impl Iterator<Item = &str> {
        self.items.iter().map(String::as_str).filter(move |item| !self.negated && !is_present(item))
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.negated, self.items.is_empty()) {
            (true, true) => f.write_str("all"),
            (true, false) => write!(f, "^{}", self.items.join(",")),
            (false, _) => f.write_str(&self.items.join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: [&str; 5] = ["cma", "rc_verbs", "self", "shm", "tcp"];

    #[test]
    fn an_item_is_a_name() {
        for value in ["ALL,", "^All", "tcp\nshm", "\u{1b}[2J"] {
            assert!(Transports::parse(value).is_err() && Devices::parse(value).is_err(), "{value}");
        }
        assert_eq!(Transports::parse("tcp,\n\tshm").unwrap().to_string(), "tcp,shm");
    }

    #[test]
    fn transports_follow_aliases_and_negation() {
        for (value, expected) in [
            ("all", "cma rc_verbs self shm tcp"),
            ("sm", "cma shm"),
            ("shm, self", "cma self shm"),
            ("\\shm", "shm"),
            ("posix", "shm"),
            ("sysv,tcp", "shm tcp"),
            ("mm", "shm"),
            ("^cma", "rc_verbs self shm tcp"),
            ("^ib,sm", "self tcp"),
            ("rc,cuda", "rc_verbs"),
            ("dc_x,xpmem,knem", "cma rc_verbs shm"),
            ("\\rc_mlx5,\\posix", "rc_verbs shm"),
            ("^rc_x,dc,xpmem,knem", "cma rc_verbs self shm tcp"),
            ("tcp:aux,self", "self"),
            ("^tcp:aux", "cma rc_verbs self shm tcp"),
            ("", ""),
        ] {
            let list = Transports::parse(value).unwrap();
            let allowed: Vec<_> = HERE.into_iter().filter(|name| list.allows(name)).collect();
            assert_eq!(allowed.join(" "), expected, "UCX_TLS={value}");
        }
    }

    #[test]
    fn only_names_that_were_asked_for_are_absent() {
        let list = Transports::parse("rc,dc_x,cuda,sm,tcp:aux,tpc").unwrap();
        assert_eq!(list.absent(&HERE).collect::<Vec<_>>(), ["cuda", "tpc"]);
        assert_eq!(Transports::parse("^cuda").unwrap().absent(&HERE).count(), 0);
    }

    #[test]
    fn a_misspelt_exclusion_is_told_from_one_that_is_absent() {
        let list = Transports::parse("^tpc,cuda,\\posix,ud:aux,rdmacm,nothing").unwrap();
        assert_eq!(list.misspelt(&HERE), [("tpc", Some("tcp")), ("nothing", None)]);
        let list = Devices::parse("^eht0,eth1,docker0,lo,mxl5_0,mlx5_[1-3]").unwrap();
        let expected = [("eht0", Some("eth0")), ("mxl5_0", Some("mlx5_0"))];
        assert_eq!(list.misspelt(&["lo", "eth0", "mlx5_0:1"]), expected);
    }

    #[test]
    fn misplaced_words_are_refused() {
        assert!(Transports::parse("all,tcp").unwrap_err().contains("alone"));
        assert!(Transports::parse("tcp,^shm").unwrap_err().contains("whole list"));
    }

    #[test]
    fn devices_match_ports_and_ranges() {
        for (value, name, expected) in [
            ("eth0", "eth0", true),
            ("eth0", "eth01", false),
            ("eth*", "eth0", false),
            ("mlx5_0", "mlx5_0:2", true),
            ("mlx5_0:1", "mlx5_0:2", false),
            ("mlx5_[0-3]:1", "mlx5_3:1", true),
            ("mlx5_[0-3]:1", "mlx5_30:1", false),
            ("mlx5_[8-11]", "mlx5_10:2", true),
            ("^lo,docker0", "lo", false),
            ("^lo,docker0", "eth0", true),
        ] {
            assert_eq!(Devices::parse(value).unwrap().allows(name), expected, "{value} on {name}");
        }
    }
}

//! A plan's text, and the sweeps in it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use ucs::{Error, Result, error};

use super::table::Table;
use super::{Plan, parse};

const LARGEST_FILE: u64 = 256 << 10;
const MAX_POINTS: usize = 1000;

pub(super) type Node<'a> = Spanned<DeValue<'a>>;

/// A plan file's contents. The leader reads the file, and sends this to the other processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Text {
    pub path: String,
    pub text: String,
}

pub(crate) struct Document<'a> {
    file: &'a Text,
    root: Node<'a>,
    /// The sweeps, in the order of the file.
    sweeps: Vec<Sweep>,
}

struct Sweep {
    /// The offset of the sweep's table in the text.
    offset: usize,
    labels: Vec<String>,
}

/// A document with one value chosen from each sweep.
pub(super) struct SweepPoint<'a> {
    document: &'a Document<'a>,
    picks: Vec<usize>,
}

impl Text {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.display().to_string(),
            text: ucs::read_text(path, "plan", LARGEST_FILE)?,
        })
    }

    fn origin(&self, offset: usize) -> String {
        format!("{}:{}", self.path, self.lines_before(offset) + 1)
    }

    fn lines_before(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn error_at(&self, offset: usize, reason: &str) -> Error {
        let line = self.text.lines().nth(self.lines_before(offset)).unwrap_or_default();
        let cause = ucs::config::odd_space(line).map(|it| format!(" ({it})")).unwrap_or_default();
        let message = format!("{}: {reason}{cause}", self.origin(offset));
        error!(InvalidParam, "{}", message.replace(char::is_control, "?"))
    }
}

impl<'a> Document<'a> {
    pub(crate) fn parse(file: &'a Text) -> Result<Self> {
        let root = DeTable::parse(&file.text).map_err(|error| {
            file.error_at(error.span().map_or(0, |span| span.start), error.message())
        })?;
        let (root, mut sweeps) =
            (Spanned::new(0..0, DeValue::Table(root.into_inner())), Vec::new());
        find_sweeps(file, "", &root, &mut sweeps)?;
        sweeps.sort_by_key(|sweep| sweep.offset);
        let document = Self { file, root, sweeps };
        match document.sweeps.last() {
            Some(last) if document.points() > MAX_POINTS => Err(file.error_at(
                last.offset,
                &format!("the sweeps make more than {MAX_POINTS} runs; shorten one"),
            )),
            _ => Ok(document),
        }
    }

    pub(crate) fn points(&self) -> usize {
        self.sweeps.iter().fold(1, |count, sweep| count.saturating_mul(sweep.labels.len()))
    }

    /// The plan at one point; the last sweep changes fastest. `processes` is the launcher's count.
    pub(crate) fn plan(&self, mut point: usize, processes: Option<u32>) -> Result<Plan> {
        let mut picks = vec![0; self.sweeps.len()];
        for (pick, sweep) in picks.iter_mut().zip(&self.sweeps).rev() {
            (*pick, point) = (point % sweep.labels.len(), point / sweep.labels.len());
        }
        let labels = picks.iter().zip(&self.sweeps).map(|(&pick, it)| it.labels[pick].clone());
        let labels = labels.collect();
        let point = SweepPoint { document: self, picks };
        let name = Path::new(&self.file.path).file_stem().unwrap_or_default().to_string_lossy();
        parse::plan(Table::root(&point, &self.root), &name, labels, processes)
    }
}

impl<'a> SweepPoint<'a> {
    /// The chosen value if `node` is a sweep.
    pub(super) fn choice(&self, node: &'a Node<'a>) -> Option<&'a Node<'a>> {
        let DeValue::Array(values) = swept(node)?.get_ref() else { return None };
        let index = self.document.sweeps.iter().position(|it| it.offset == node.span().start)?;
        values.get(self.picks[index])
    }

    pub(super) fn origin(&self, offset: usize) -> String {
        self.document.file.origin(offset)
    }

    pub(super) fn error_at(&self, offset: usize, reason: &str) -> Error {
        self.document.file.error_at(offset, reason)
    }
}

/// The value in `{ sweep = VALUE }`, if `node` is such a table.
fn swept<'a>(node: &'a Node<'a>) -> Option<&'a Node<'a>> {
    let DeValue::Table(table) = node.get_ref() else { return None };
    table.iter().find(|(key, _)| table.len() == 1 && key.get_ref() == "sweep").map(|it| it.1)
}

fn find_sweeps(file: &Text, key: &str, node: &Node<'_>, sweeps: &mut Vec<Sweep>) -> Result<()> {
    let offset = node.span().start;
    match (swept(node).map(Spanned::get_ref), node.get_ref()) {
        (Some(DeValue::Array(values)), _) if !values.is_empty() => {
            let before = sweeps.len();
            values.iter().try_for_each(|value| find_sweeps(file, key, value, sweeps))?;
            if sweeps.len() > before {
                return Err(
                    file.error_at(offset, "a sweep cannot hold another; list the combinations")
                );
            }
            let label = |value: &Node<'_>| {
                let words: Vec<_> = file.text[value.span()].split_whitespace().collect();
                let label = format!("{key}={}", words.join(" ").trim_matches(['"', '\'']));
                label.replace(char::is_control, "?")
            };
            sweeps.push(Sweep { offset, labels: values.iter().map(label).collect() });
            Ok(())
        }
        (Some(_), _) => {
            Err(file.error_at(offset, "a sweep needs a list, such as { sweep = [1, 2] }"))
        }
        (None, DeValue::Table(table)) => table
            .iter()
            .try_for_each(|(key, value)| find_sweeps(file, key.get_ref(), value, sweeps)),
        (None, DeValue::Array(values)) => {
            values.iter().try_for_each(|value| find_sweeps(file, key, value, sweeps))
        }
        (None, _) => Ok(()),
    }
}

//! Reading a plan's tables and values, with errors that name the line.

use std::fmt::Display;
use std::ops::RangeInclusive;

use toml::de::DeValue;
use ucs::{Error, Result};

use super::document::{Node, SweepPoint};
use crate::base::{console, units};

/// A value in a plan. For a sweep, this is the value that is chosen at the current point.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    point: &'a SweepPoint<'a>,
    key: &'a str,
    node: &'a Node<'a>,
    pub is_swept: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a>(pub Item<'a>);

impl<'a> Table<'a> {
    pub(super) fn root(point: &'a SweepPoint<'a>, node: &'a Node<'a>) -> Self {
        Self(Item { point, key: "", node, is_swept: false })
    }

    pub(super) fn allow(self, known: &[&str]) -> Result<Self> {
        let unknown = self.entries().filter(|(key, ..)| !known.contains(key));
        let Some((key, offset, _)) = unknown.min_by_key(|it| it.1) else { return Ok(self) };
        let choices = console::suggest_choices(key, known);
        Err(self.0.point.error_at(offset, &format!("there is no key {key:.40?} here; {choices}")))
    }

    pub(super) fn get(self, key: &str) -> Option<Item<'a>> {
        self.entries().find(|it| it.0 == key).map(|(key, _, node)| self.0.child(key, node))
    }

    pub(super) fn need(self, key: &str, example: &str) -> Result<Item<'a>> {
        self.get(key)
            .ok_or_else(|| self.0.error_at(format!("{key} is missing; add {key} = {example}")))
    }

    /// Applies `read` to the value of `key`, if the table has that key.
    pub(super) fn read<T>(
        self,
        key: &str,
        read: impl FnOnce(Item<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    pub(super) fn count(self, key: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        self.read(key, |item| item.count(range))
    }

    /// Reads a boolean, which is `false` if it is absent.
    pub(super) fn flag(self, key: &str) -> Result<bool> {
        Ok(self.read(key, |item| item.choice(&[("true", true), ("false", false)]))? == Some(true))
    }

    /// Fails with `reason` if the table has `key`.
    pub(super) fn forbid(self, key: &str, reason: &str) -> Result<()> {
        self.get(key).map_or(Ok(()), |item| Err(item.error_at(reason)))
    }

    fn entries(self) -> impl Iterator<Item = (&'a str, usize, &'a Node<'a>)> {
        let entries = self.0.node.get_ref().as_table().into_iter().flat_map(|table| table.iter());
        entries.map(|(key, node)| (&**key.get_ref(), key.span().start, node))
    }
}

impl<'a> Item<'a> {
    pub(super) fn origin(self) -> String {
        self.point.origin(self.node.span().start)
    }

    pub(super) fn error_at(self, reason: impl Display) -> Error {
        let key = if self.key.is_empty() { String::new() } else { format!("{}: ", self.key) };
        self.point.error_at(self.node.span().start, &format!("{key}{reason}"))
    }

    pub(super) fn table(self, known: &[&str]) -> Result<Table<'a>> {
        match self.node.get_ref() {
            DeValue::Table(_) => Table(self).allow(known),
            _ => Err(self.error_at(format!("expected a table with some of {}", known.join(", ")))),
        }
    }

    /// The items of a list. Any other value counts as a list of one.
    pub(super) fn list(self) -> Result<Vec<Self>> {
        match self.node.get_ref() {
            DeValue::Array(nodes) if nodes.is_empty() => Err(self.error_at("the list is empty")),
            DeValue::Array(nodes) => Ok(nodes.iter().map(|it| self.child(self.key, it)).collect()),
            _ => Ok(vec![self]),
        }
    }

    /// A number may be written with quotes or without.
    pub(super) fn text(self) -> Result<String> {
        match self.node.get_ref() {
            DeValue::String(text) if text.contains(char::is_control) => {
                Err(self.error_at("it holds a control character"))
            }
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(it) => match i128::from_str_radix(it.as_str(), it.radix()) {
                Ok(number) => Ok(number.to_string()),
                Err(_) => Err(self.error_at("that is too large")),
            },
            DeValue::Float(number) => Ok(number.as_str().to_owned()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            _ => {
                Err(self
                    .error_at("expected one value; to run with several, write { sweep = [...] }"))
            }
        }
    }

    pub(super) fn parse<T>(self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        let text = self.text()?;
        parse(&text).map_err(|reason| self.error_at(format!("{text:.40?}: {reason}")))
    }

    pub(super) fn count(self, range: RangeInclusive<u64>) -> Result<u64> {
        self.parse(|text| match units::count(text) {
            Ok(count) if range.contains(&count) => Ok(count),
            _ => Err(format!("expected a whole number from {} to {}", range.start(), range.end())),
        })
    }

    pub(super) fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T> {
        self.parse(|text| {
            let word = text.to_lowercase().replace('_', "-");
            let found = choices.iter().find(|it| it.0 == word).map(|it| it.1);
            let names: Vec<_> = choices.iter().map(|it| it.0).collect();
            found.ok_or_else(|| {
                format!("it is not supported; {}", console::suggest_choices(text, &names))
            })
        })
    }

    fn child(self, key: &'a str, node: &'a Node<'a>) -> Self {
        let choice = self.point.choice(node);
        Self { point: self.point, key, node: choice.unwrap_or(node), is_swept: choice.is_some() }
    }
}

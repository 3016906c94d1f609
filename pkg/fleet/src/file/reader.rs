//! Reads the maps of a file key by key, and collects every fault.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use coracle_config::tree::{Tree, Value};

/// Messages with their lines.
#[derive(Default)]
pub struct Log {
    pub faults: RefCell<BTreeSet<(usize, String)>>,
    /// By message, with the first line that it holds for.
    pub notices: RefCell<BTreeMap<String, usize>>,
}

impl Log {
    pub fn fault(&self, line: usize, message: impl Display) {
        self.faults.borrow_mut().insert((line, message.to_string()));
    }

    pub fn notice(&self, line: usize, message: String) {
        self.notices.borrow_mut().entry(message).or_insert(line);
    }
}

/// The closest of the `known` words, if it is close.
pub fn nearest<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let plain = word.to_lowercase().replace('-', "_");
    let (distance, found) = known.into_iter().map(|known| (strsim::damerau_levenshtein(&plain, known), known)).min()?;
    (distance <= 1 + plain.len() / 4).then_some(found)
}

/// A value, and what to call it in a message.
#[derive(Clone)]
pub struct Item<'a> {
    pub log: &'a Log,
    pub key: &'a str,
    path: String,
    tree: &'a Tree,
}

impl<'a> Item<'a> {
    pub fn root(log: &'a Log, tree: &'a Tree) -> Self {
        Self { log, key: "", path: String::new(), tree }
    }

    pub fn line(&self) -> usize {
        self.tree.line
    }

    pub fn is_blank(&self) -> bool {
        self.tree.is_blank()
    }

    pub fn fault(&self, problem: impl Display) {
        let subject = if self.path.is_empty() { String::new() } else { format!("`{}`: ", self.path) };
        self.log.fault(self.line(), format!("{subject}{problem}"));
    }

    pub fn ignore(&self, why: &str) {
        if !self.is_blank() {
            self.log.notice(self.line(), format!("`{}` is ignored: {why}", self.path));
        }
    }

    pub fn text(&self) -> Option<&'a str> {
        match &self.tree.value {
            Value::Text(text) => return Some(text),
            Value::Null => return Some(""),
            _ => self.fault("this takes one value; write `key: value`, with a space after the colon"),
        }
        None
    }

    /// The error of `parse` is shown, and the text is not.
    pub fn parse<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        parse(self.text()?).map_err(|problem| self.fault(problem)).ok()
    }

    pub fn switch(&self) -> Option<bool> {
        self.parse(|text| match &*text.to_lowercase() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err("write true or false"),
        })
    }

    /// A single value counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        match &self.tree.value {
            Value::List(items) => {
                items.iter().filter(|tree| !tree.is_empty()).map(|tree| Self { tree, ..self.clone() }).collect()
            }
            _ => vec![self.clone()],
        }
    }

    /// Those of a map whose keys the user chooses.
    pub fn entries(&self) -> Vec<Self> {
        let Value::Map(entries) = &self.tree.value else {
            if !self.tree.is_empty() {
                self.fault("this takes keys with values; write `key: value`, with a space after the colon");
            }
            return Vec::new();
        };
        let (mut seen, dot) = (BTreeMap::new(), if self.path.is_empty() { "" } else { "." });
        let entry = |(key, tree): &'a (String, Tree)| {
            // Whatever follows these is probably a value, and may be a secret.
            let shown = key.split([' ', '=', ':']).next().unwrap_or_default().escape_debug();
            let item = Self { log: self.log, key, path: format!("{}{dot}{shown}", self.path), tree };
            seen.insert(key, tree.line)
                .inspect(|first| item.fault(format!("it is already set at line {first}; keep one")));
            item
        };
        entries.iter().map(entry).collect()
    }

    pub fn section(&self) -> Section<'a> {
        Section { log: self.log, line: self.line(), left: self.entries(), known: Vec::new() }
    }
}

/// A map whose keys we choose. When it is dropped, each key that was not asked for is a fault.
pub struct Section<'a> {
    pub log: &'a Log,
    pub line: usize,
    left: Vec<Item<'a>>,
    known: Vec<&'static str>,
}

impl<'a> Section<'a> {
    /// `rke config` writes every key, so one that is empty counts as absent.
    pub fn take(&mut self, key: &'static str) -> Option<Item<'a>> {
        self.known.push(key);
        self.left.extract_if(.., |item| item.key == key).last().filter(|item| !item.tree.is_empty())
    }

    pub fn parse<T, E: Display>(&mut self, key: &'static str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        self.take(key)?.parse(parse)
    }

    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.take(key)?.text().map(str::to_owned)
    }

    pub fn switch(&mut self, key: &'static str) -> Option<bool> {
        self.take(key)?.switch()
    }

    pub fn items(&mut self, key: &'static str) -> Vec<Item<'a>> {
        self.take(key).map(|item| item.items()).unwrap_or_default()
    }

    pub fn entries(&mut self, key: &'static str) -> Vec<Item<'a>> {
        self.take(key).map(|item| item.entries()).unwrap_or_default()
    }

    pub fn section(&mut self, key: &'static str) -> Self {
        let (log, line) = (self.log, self.line);
        self.take(key).map_or_else(|| Self { log, line, left: Vec::new(), known: Vec::new() }, |item| item.section())
    }

    pub fn ignore(&mut self, keys: &[&'static str], why: &str) {
        keys.iter().filter_map(|key| self.take(key)).for_each(|item| item.ignore(why));
    }

    /// For a key whose loss would leave the cluster less safe than the file says.
    pub fn refuse(&mut self, key: &'static str, remedy: &str) {
        let is_off = |tree: &Tree| matches!(&tree.value, Value::Text(text) if text == "false");
        let Some(item) = self.take(key) else { return };
        let is_disabled = matches!(&item.tree.value, Value::Map(all) if all.iter().any(|(key, tree)| key == "enabled" && is_off(tree)));
        if !item.is_blank() && !is_off(item.tree) && !is_disabled {
            item.fault(format!("this is not supported; {remedy}"));
        }
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        for item in &self.left {
            match nearest(item.key, self.known.iter().copied()) {
                Some(meant) => item.fault(format!("there is no such key; did you mean `{meant}`?")),
                None => item.fault("there is no such key; remove it, or check its indentation"),
            }
        }
    }
}

//! A YAML document with its lines, for a reader that goes on after a fault. Scalars stay as they were typed.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::yaml::Fault;

/// These also bound what aliases expand to.
const MAX_BYTES: usize = 32 << 20;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Default)]
pub struct Tree {
    /// For an entry of a map, that of its key.
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Null,
    Text(String),
    List(Vec<Tree>),
    /// In the order of the file, with any repeated keys. Merge keys have been resolved.
    Map(Vec<(String, Tree)>),
}

impl Tree {
    fn children(&self) -> Vec<&Self> {
        match &self.value {
            Value::List(items) => items.iter().collect(),
            Value::Map(entries) => entries.iter().map(|(_, tree)| tree).collect(),
            Value::Null | Value::Text(_) => Vec::new(),
        }
    }

    /// Whether it is null, or a text, a list or a map with nothing in it.
    pub fn is_empty(&self) -> bool {
        self.children().is_empty() && self.is_blank()
    }

    /// Whether it holds no text at any depth.
    pub fn is_blank(&self) -> bool {
        !matches!(&self.value, Value::Text(text) if !text.is_empty()) && self.children().into_iter().all(Self::is_blank)
    }

    fn depth(&self) -> usize {
        1 + self.children().into_iter().map(Self::depth).max().unwrap_or(0)
    }

    fn bytes(&self) -> usize {
        let own = match &self.value {
            Value::Text(text) => text.len(),
            Value::Map(entries) => entries.iter().map(|(key, _)| key.len()).sum(),
            Value::Null | Value::List(_) => 0,
        };
        size_of::<Self>() + own + self.children().into_iter().map(Self::bytes).sum::<usize>()
    }
}

/// `items` are keys and values in turn.
fn pair_up(items: Vec<Tree>) -> Result<Value, Fault> {
    let (mut items, mut entries, mut merged) = (items.into_iter(), Vec::new(), Vec::new());
    while let Some((Tree { line, value: key }, tree)) = items.next().zip(items.next()) {
        match (key, tree.value) {
            (Value::Text(key), Value::List(maps)) if key == "<<" => {
                merged.extend(maps.into_iter().map(|map| (line, map.value)))
            }
            (Value::Text(key), value) if key == "<<" => merged.push((line, value)),
            (Value::Text(key), value) => entries.push((key, Tree { line, value })),
            _ => return Err(Fault { line, message: "this key is no text; put a value with braces in quotes".into() }),
        }
    }
    for (line, map) in merged {
        let Value::Map(map) = map else { return Err(Fault { line, message: "`<<` takes a map; name one".into() }) };
        let present = std::collections::HashSet::<String>::from_iter(entries.iter().map(|(key, _)| key.clone()));
        entries.extend(map.into_iter().filter(|(key, _)| !present.contains(key)));
    }
    Ok(Value::Map(entries))
}

pub fn parse(text: &str) -> Result<Tree, Fault> {
    // Each list or map that is open, with its line, its anchor and its items so far.
    let (mut open, mut anchors) = (Vec::<(usize, usize, Vec<Tree>)>::new(), HashMap::<usize, Tree>::new());
    let (mut document, mut bytes) = (Tree { line: 1, value: Value::Null }, 0);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| Fault {
            line: error.marker().line(),
            message: format!("this is not valid YAML ({}); write `key: value`, indented with spaces", error.info()),
        })?;
        let (line, is_map) = (span.start.line(), matches!(event, Event::MappingEnd));
        let refuse = |message: &str| Err(Fault { line, message: message.into() });
        let (tree, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, ..) if text.contains('\u{a0}') => {
                return refuse("this line holds a no-break space; retype its spaces");
            }
            Event::Scalar(text, ScalarStyle::Plain, ..) if text.starts_with(['\u{201c}', '\u{2018}']) => {
                return refuse("YAML does not know curly quotes; use straight ones");
            }
            Event::Scalar(text, style, anchor, _) => {
                let is_null = style == ScalarStyle::Plain && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (Tree { line, value: if is_null { Value::Null } else { Value::Text(text.into()) } }, anchor)
            }
            Event::Alias(anchor) => (Tree { line, ..anchors.get(&anchor).cloned().unwrap_or_default() }, 0),
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                open.push((line, anchor, Vec::new()));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let (line, anchor, items) = open.pop().unwrap_or_default();
                (Tree { line, value: if is_map { pair_up(items)? } else { Value::List(items) } }, anchor)
            }
            _ => continue,
        };
        bytes += tree.bytes();
        if bytes > MAX_BYTES || open.len() + tree.depth() > MAX_DEPTH {
            return refuse("the file is too large or too deep by here, with its aliases; simplify it");
        }
        if anchor != 0 {
            anchors.insert(anchor, tree.clone());
        }
        match open.last_mut() {
            Some((.., items)) => items.push(tree),
            None if tree.is_empty() => {}
            None if document.is_empty() => document = tree,
            None => {
                let message = "a second YAML document starts here; remove the `---` line above it".into();
                return Err(Fault { line: tree.line, message });
            }
        }
    }
    Ok(document)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_map_fills_in_only_what_is_missing() {
        let tree = parse("a: &a {x: 1, y: 2}\nb:\n  <<: *a\n  x: 03").unwrap();
        let Value::Map(entries) = &tree.children()[1].value else { panic!("it is no map") };
        let shown = entries.iter().map(|(key, tree)| match &tree.value {
            Value::Text(text) => format!("{key}={text}@{}", tree.line),
            _ => panic!("it is no text"),
        });
        assert_eq!(Vec::from_iter(shown), ["x=03@4", "y=2@1"]);
    }

    #[test]
    fn aliases_cannot_fill_the_memory() {
        let levels = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
        let fault = parse(&format!("a0: &a0 x\n{}", String::from_iter(levels))).err().unwrap();
        assert!(fault.message.contains("too large"), "{fault}");
    }
}

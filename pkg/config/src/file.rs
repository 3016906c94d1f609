//! Reads settings files.
//!
//! Values stay as they were typed, whatever YAML would make of them: `0644` is not 420, and a token of digits keeps
//! its leading zeros. Errors never quote a value, since it may be the token.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use coracle_host::files;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::{Error, Origin};

/// The most values that one key may hold. It also bounds what aliases expand to.
const MAX_ITEMS: usize = 4096;
const MAX_VALUE_LEN: usize = 16 << 10;

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    /// Written as `key+`.
    pub appends: bool,
    pub values: Vec<String>,
    pub origin: Origin,
}

/// `main` and then the drop-ins beside it, in the order that they apply.
pub fn with_drop_ins(main: &Path) -> Result<Vec<PathBuf>, Error> {
    let is_drop_in = |path: &PathBuf| {
        let is_yaml =
            path.extension().is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"));
        // Editors leave hidden lock and metadata files under the same ending.
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        is_yaml && !hidden && !path.is_dir()
    };
    let drop_ins = files::list(&main.with_added_extension("d"))?.into_iter().filter(is_drop_in);
    Ok(main.exists().then(|| main.to_owned()).into_iter().chain(drop_ins).collect())
}

/// A text file's contents, in UTF-8 or whatever its byte order mark says.
pub fn load_text(path: &Path) -> Result<Option<String>, Error> {
    Ok(files::load(path)?.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

pub fn parse(path: &Path, text: &str) -> Result<Vec<Entry>, Error> {
    // Text pasted from a web page looks right, so the parser's own complaint would be a riddle.
    let has_hard_space = |line: &str| line.split('#').next().is_some_and(|setting| setting.contains('\u{a0}'));
    read(path, text).map_err(|error| match text.lines().position(has_hard_space) {
        Some(index) => {
            let origin = Origin::File { path: path.to_owned(), line: index + 1 };
            Error::at(&origin, "this line holds a no-break space; retype its spaces")
        }
        None => error,
    })
}

fn read(path: &Path, text: &str) -> Result<Vec<Entry>, Error> {
    let origin = |line| Origin::File { path: path.to_owned(), line };
    let mut reader = Reader::default();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let problem =
                format!("this is not valid YAML ({}); write `key: value`, indented with spaces", error.info());
            Error::at(&origin(error.marker().line()), problem)
        })?;
        let origin = origin(span.start.line());
        reader.take(event, &origin).map_err(|problem| Error::at(&origin, problem))?;
    }
    Ok(reader.entries)
}

#[derive(Default)]
enum Expecting {
    #[default]
    Document,
    Key,
    Value(Entry),
    Item {
        entry: Entry,
        anchor: usize,
    },
}

#[derive(Default)]
struct Reader {
    expecting: Expecting,
    anchors: HashMap<usize, Vec<String>>,
    entries: Vec<Entry>,
}

impl Reader {
    fn take(&mut self, event: Event<'_>, origin: &Origin) -> Result<(), String> {
        let values = self.values_of(&event)?;
        self.expecting = match (std::mem::take(&mut self.expecting), event, values) {
            (Expecting::Document, Event::MappingStart(..), _) if self.entries.is_empty() => Expecting::Key,
            (Expecting::Document, Event::MappingStart(..), _) => {
                return Err("a second YAML document starts here; remove the `---` line above it".into());
            }
            (Expecting::Document, _, Some(values)) if values.is_empty() => Expecting::Document,
            (Expecting::Key, Event::MappingEnd, _) => Expecting::Document,
            (Expecting::Key, Event::Scalar(key, ..), _) => Expecting::Value(self.begin(&key, origin)?),
            (Expecting::Value(entry), Event::SequenceStart(_, anchor, _), _) => Expecting::Item { entry, anchor },
            (Expecting::Value(entry), _, Some(values)) => self.finish(Entry { values, ..entry }),
            (Expecting::Item { mut entry, anchor }, _, Some(values)) => {
                entry.values.extend(values);
                if entry.values.len() > MAX_ITEMS {
                    return Err(format!("`{}` has more than {MAX_ITEMS} values; shorten the list", entry.key));
                }
                Expecting::Item { entry, anchor }
            }
            (Expecting::Item { entry, anchor }, Event::SequenceEnd, _) => {
                self.anchors.insert(anchor, entry.values.clone());
                self.finish(entry)
            }
            (
                Expecting::Value(entry) | Expecting::Item { entry, .. },
                Event::MappingStart(..) | Event::SequenceStart(..),
                _,
            ) => {
                let key = entry.key;
                return Err(format!("`{key}` takes a value or a list of values; write a pair as `- \"name=value\"`"));
            }
            (_, Event::Scalar(..) | Event::Alias(_) | Event::SequenceStart(..) | Event::MappingStart(..), _) => {
                return Err("expected a setting; write `key: value`, with a space after the colon".into());
            }
            (unchanged, ..) => unchanged,
        };
        Ok(())
    }

    /// What a scalar or an alias stands for. A null stands for no value.
    fn values_of(&mut self, event: &Event<'_>) -> Result<Option<Vec<String>>, String> {
        Ok(match event {
            Event::Scalar(text, ..) if text.contains(char::REPLACEMENT_CHARACTER) => {
                return Err("this is not valid UTF-8; save the file as UTF-8".into());
            }
            Event::Scalar(text, ..) if text.len() > MAX_VALUE_LEN => {
                return Err(format!("this value is longer than {MAX_VALUE_LEN} bytes; shorten it"));
            }
            Event::Scalar(text, ..) if text.starts_with(['\u{201c}', '\u{2018}']) => {
                return Err("YAML does not know curly quotes; use straight ones".into());
            }
            Event::Scalar(text, style, anchor, _) => {
                let null = *style == ScalarStyle::Plain && matches!(&**text, "" | "~" | "null" | "Null" | "NULL");
                let values = if null { Vec::new() } else { vec![text.to_string()] };
                self.anchors.insert(*anchor, values.clone());
                Some(values)
            }
            Event::Alias(anchor) => self.anchors.get(anchor).cloned(),
            _ => None,
        })
    }

    fn begin(&self, key: &str, origin: &Origin) -> Result<Entry, String> {
        let (key, appends) = key.strip_suffix('+').map_or((key, false), |key| (key, true));
        let key = crate::catalog::find(key.trim())?.name;
        if let Some(earlier) = self.entries.iter().find(|entry| entry.key == key && (entry.appends || !appends)) {
            return Err(format!(
                "`{key}` is already set at {}; keep one, and put all values in its list",
                earlier.origin
            ));
        }
        Ok(Entry { key: key.to_owned(), appends, values: Vec::new(), origin: origin.clone() })
    }

    fn finish(&mut self, entry: Entry) -> Expecting {
        self.entries.push(entry);
        Expecting::Key
    }
}

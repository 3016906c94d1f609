//! Reads YAML as Kubernetes does, with errors that give the line and quote no value.

use serde::de::DeserializeOwned;
use serde_saphyr::MessageFormatter;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Fault {
    pub line: usize,
    pub message: String,
}

/// Text in UTF-8, or in whatever its byte order mark says. `None` if it is neither. Each line ends with a line feed.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_broken) = encoding_rs::UTF_8.decode(bytes);
    (!is_broken).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses one document.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let has_hard_space = |line: &str| line.split('#').next().is_some_and(|code| code.contains('\u{a0}'));
        if let Some(index) = text.lines().position(has_hard_space) {
            return Fault { line: index + 1, message: "this line holds a no-break space; retype its spaces".into() };
        }
        let line = error.location().and_then(|at| usize::try_from(at.line()).ok()).unwrap_or(1).max(1);
        let said = serde_saphyr::UserMessageFormatter.format_message(&error);
        // serde puts the value between these, and it may be a password.
        let message = match said.split_once(", expected ").filter(|_| said.starts_with("invalid ")) {
            Some((_, expected)) => format!("expected {expected}"),
            None => said.into_owned(),
        };
        Fault { line, message: format!("{message}; correct that line") }
    })
}

/// Each document of a stream, with the number of lines before it. A fault in one then costs no other its line numbers.
pub fn documents(text: &str) -> Vec<(usize, &str)> {
    let (mut all, mut start, mut offset) = (Vec::new(), (0, 0), 0);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        if line.strip_prefix("---").is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace)) {
            all.push((start.0, &text[start.1..offset]));
            start = (index, offset);
        }
        offset += line.len();
    }
    all.push((start.0, &text[start.1..]));
    all
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn scalars_mean_what_they_mean_to_kubectl() {
        let parsed: Value = parse("mode: 0644\nswitch: yes\ntext: 'no'\nversion: 1.2.3").unwrap();
        assert_eq!(parsed, json!({ "mode": 420, "switch": true, "text": "no", "version": "1.2.3" }));
    }

    #[test]
    fn only_a_marker_at_the_start_of_a_line_splits() {
        let text = "a: |\n  ---\n--- # two\nb: 1\n----\n---";
        assert_eq!(decode(text.replace('\n', "\r").as_bytes()).unwrap(), text);
        assert_eq!(documents(text), [(0, "a: |\n  ---\n"), (2, "--- # two\nb: 1\n----\n"), (5, "---")]);
    }
}

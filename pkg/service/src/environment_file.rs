//! `NAME="VALUE"` lines, in the one form that systemd and a shell read alike.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Error;

pub type Variables = BTreeMap<String, String>;

pub fn render(variables: &Variables) -> Result<String, Error> {
    let line = |(name, value): (&String, &String)| {
        let escaped = ['\\', '"', '$', '`'].iter().fold(value.clone(), |text, c| text.replace(*c, &format!("\\{c}")));
        if value.contains(['\n', '\r']) {
            Err(Error::LineBreak(name.clone()))
        } else {
            Ok(format!("{name}=\"{escaped}\"\n"))
        }
    };
    variables.iter().map(line).collect()
}

/// It takes what a user may add by hand too. `path` names it in errors.
pub fn parse(text: &str, path: &Path) -> Result<Variables, Error> {
    let lines =
        (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with(['#', ';']));
    let variable = |line: &str| {
        let line = line.strip_prefix("export ").unwrap_or(line);
        // systemd takes spaces without quotes.
        let words = if line.contains(['"', '\'', '\\']) { shlex::split(line)? } else { vec![line.to_owned()] };
        let [word] = &words[..] else { return None };
        let is_name = |name: &str| !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        word.split_once('=').filter(|(name, _)| is_name(name)).map(|(name, value)| (name.to_owned(), value.to_owned()))
    };
    lines.map(|(line, text)| variable(text).ok_or_else(|| Error::BadLine { path: path.to_owned(), line })).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_line_of_text_comes_back_and_a_bad_one_is_not_shown() {
        let variables =
            Variables::from([("A".into(), r#"a  b 'c' "d" $e `f` \g\ %h #i"#.into()), ("B".into(), String::new())]);
        assert_eq!(parse(&render(&variables).unwrap(), Path::new("f")).unwrap(), variables);
        let error = parse("# note\nexport A=1 2\nhunter2\n", Path::new("f")).unwrap_err().to_string();
        assert!(error.starts_with("f, line 3") && !error.contains("hunter2"), "{error}");
    }
}

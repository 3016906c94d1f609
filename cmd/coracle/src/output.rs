//! `-o json`

use std::io::{self, Write};

use clap::{Arg, ArgMatches};

pub fn flag() -> Arg {
    Arg::new("output")
        .long("output")
        .short('o')
        .value_parser(["text", "table", "json"])
        .default_value("text")
        .help("Format")
}

/// Prints `value` as JSON if that was asked for, and otherwise calls `as_text`.
pub fn print(
    matches: &ArgMatches,
    value: &impl serde::Serialize,
    as_text: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    match matches.get_one::<String>("output").map(String::as_str) {
        Some("json") => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?),
        _ => as_text(),
    }
}

pub fn timestamp(unix_seconds: i64) -> String {
    let time =
        std::time::UNIX_EPOCH + std::time::Duration::from_secs(unix_seconds.clamp(0, 253_402_300_799).cast_unsigned());
    humantime::format_rfc3339_seconds(time).to_string()
}

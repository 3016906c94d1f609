//! Tables for a terminal.

use std::io::{self, Write};

pub fn print<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let rows: Vec<[String; N]> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| format!("{:width$}  ", cell.replace(char::is_control, " ")));
        writeln!(io::stdout(), "{}", cells.collect::<String>().trim_end())
    })
}

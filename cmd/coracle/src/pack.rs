//! `coracle pack-bundle`, which only the build runs. Appending its output to the binary makes `dist/coracle`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, value_parser};

pub fn command() -> Command {
    let paths = ["folder", "output"].map(|name| Arg::new(name).required(true).value_parser(value_parser!(PathBuf)));
    Command::new("pack-bundle")
        .hide(true)
        .args(paths)
        .arg(Arg::new("level").required(true).value_parser(value_parser!(i32)))
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let [folder, output] = ["folder", "output"].map(|name| matches.get_one::<PathBuf>(name).expect("clap requires it"));
    Ok(coracle_bundle::pack(folder, output, *matches.get_one("level").expect("clap requires it"))?)
}

/// For a binary from `cargo install`.
pub fn ensure_bundle() -> Result<()> {
    Ok(coracle_bundle::ensure_built(|dir| {
        eprintln!(
            "This binary was built by cargo alone, so it now builds Kubernetes and containerd from their pins, in {}.\n\
             That is done once. It needs Go and a network, installs missing build tools, and can take half an hour.",
            dir.display()
        );
    })?)
}

//! Gets a new binary, and checks it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use coracle_bundle::{Bundle, Release};
use coracle_host::command;
use coracle_host::files::{self, At};
use coracle_workflow::{Cause, Report};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const MAX_BYTES: u64 = 1 << 30;
const MAX_SUMS_BYTES: u64 = 64 << 10;
const SILENCE: Duration = Duration::from_secs(60);
const DEADLINE: Duration = Duration::from_secs(6 * 3600);
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

fn is_url(place: &str) -> bool {
    place.starts_with("https://") || place.starts_with("http://")
}

/// Without what may be a credential.
pub fn shown(place: &str) -> String {
    let Some((scheme, rest)) = place.split_once("://") else { return place.to_owned() };
    let rest = rest.split('?').next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    format!("{scheme}://{}{path}", authority.rsplit('@').next().unwrap_or_default())
}

/// Blocks. `place` is a URL or a path.
pub fn open(place: &str) -> io::Result<Box<dyn Read>> {
    if !is_url(place) {
        return Ok(Box::new(File::open(place)?));
    }
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = Vec::from_iter(roots.iter().map(|root| Certificate::from_der(root).to_owned()));
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let settings = ureq::Agent::config_builder()
        .tls_config(tls.build())
        // No redirection may lose TLS.
        .https_only(place.starts_with("https://"))
        .timeout_connect(Some(SILENCE))
        .timeout_per_read(Some(SILENCE))
        .timeout_global(Some(DEADLINE));
    let response = settings.build().new_agent().get(place).call().map_err(io::Error::other)?;
    Ok(Box::new(response.into_body().into_reader()))
}

/// Copies, and gives the SHA-256 in hex.
pub fn copy_and_digest(from: impl Read, mut to: impl Write) -> io::Result<String> {
    let (mut from, mut context, mut buffer) = (from.take(MAX_BYTES), Context::new(&SHA256), vec![0; 1 << 16]);
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(hex::encode(context.finish()));
        }
        context.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
    }
}

/// The binary, and the file of checksums beside it. `from` is either that binary or a release's folder.
fn plan_places(from: &str, is_folder: bool, architecture: &str) -> (String, String) {
    let (folder, name) = from.rsplit_once('/').unwrap_or((".", from));
    let sums = |folder: &str| format!("{}/sha256sum-{architecture}.txt", folder.trim_end_matches('/'));
    let names_binary = name.split('?').next().is_some_and(|name| name == "coracle" || name.ends_with(architecture));
    match is_folder || (is_url(from) && !names_binary) {
        true => (format!("{}/coracle-{architecture}", from.trim_end_matches('/')), sums(from)),
        false => (from.to_owned(), sums(folder)),
    }
}

fn load_checksum(sums: &str, binary: &str) -> io::Result<Option<String>> {
    let mut text = String::new();
    open(sums)?.take(MAX_SUMS_BYTES).read_to_string(&mut text)?;
    let entries = text.lines().filter_map(|line| line.split_once(' '));
    let mut entries =
        entries.filter(|(_, name)| binary.rsplit('/').next() == Some(name.trim_start_matches([' ', '*'])));
    Ok(entries.next().map(|(digest, _)| digest.to_owned()))
}

/// Blocks. Gives the binary's digest. A local file needs no checksum, since its bundle has one.
pub fn fetch(from: &str, checksum: Option<&str>, architecture: &str, to: &Path) -> Result<String, Cause> {
    let from = from.strip_prefix("file://").unwrap_or(from);
    let (binary, sums) = plan_places(from, Path::new(from).is_dir(), architecture);
    let failed =
        |place: &str, error: io::Error| format!("cannot fetch {}: {}; check --from", shown(place), Report(&error));
    let expected = match checksum.map_or_else(|| load_checksum(&sums, &binary), |given| Ok(Some(given.to_owned()))) {
        Ok(None) if is_url(from) => {
            return Err(format!("{} does not list that binary; give --sha256", shown(&sums)).into());
        }
        Err(error) if is_url(from) => return Err((failed(&sums, error) + ", or give --sha256").into()),
        found => found.unwrap_or_default(),
    };
    files::ensure_absent(to)?;
    let file = File::options().write(true).create_new(true).mode(0o755).open(to).at("write", to)?;
    let digest =
        open(&binary).and_then(|source| copy_and_digest(source, &file)).map_err(|error| failed(&binary, error))?;
    file.sync_all().at("write", to)?;
    if expected.is_some_and(|expected| !expected.eq_ignore_ascii_case(&digest)) {
        return Err(format!(
            "the checksum of {} does not match; nothing was changed. Fetch the release again",
            shown(&binary)
        )
        .into());
    }
    let whole = Bundle::open(to).and_then(|bundle| bundle.verify());
    whole.map_err(|_| {
        format!("{} is damaged, or is no release of Coracle; nothing was changed. Fetch it again", shown(&binary))
    })?;
    Ok(digest)
}

/// Running it also shows that it suits this machine.
pub async fn release_of(program: &Path) -> Result<Release, Cause> {
    let unfit = |reason: String| format!("that binary does not run here ({reason}); take the one for {ARCHITECTURE}");
    let banner = command::run(program, &["--version"], "").await.map_err(|error| unfit(Report(&error).to_string()))?;
    let release = banner.lines().next().and_then(|line| Release::parse(line.split_once(" version ")?.1));
    Ok(release.ok_or_else(|| unfit("it names no release".to_owned()))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_a_binary_or_its_folder_and_is_shown_without_credentials() {
        let binary = format!("https://a/v1/coracle-{ARCHITECTURE}");
        let expected = (binary.clone(), format!("https://a/v1/sha256sum-{ARCHITECTURE}.txt"));
        assert!(
            ["https://a/v1", "https://a/v1/", &binary]
                .iter()
                .all(|from| plan_places(from, false, ARCHITECTURE) == expected)
        );
        assert_eq!(plan_places("new", false, ARCHITECTURE).0, "new");
        assert_eq!(shown("https://u:p@a/b@c?signature=d"), "https://a/b@c");
    }
}

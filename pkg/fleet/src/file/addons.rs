//! `addons` and `addons_include`.

use std::io::Read;
use std::path::Path;

use coracle_admin::upgrade::fetch;
use coracle_config::yaml;
use coracle_host::files::LOAD_LIMIT;
use coracle_workflow::Report;

use super::nodes::local_path;
use super::reader::Section;

const MAX_ADDONS: usize = 100;

pub struct Addon {
    /// That of its Addon object. It stays when the add-on moves within the list, or its URL names a new version.
    pub name: String,
    source: Source,
}

enum Source {
    Text(String),
    Url(String),
}

fn load(place: &str) -> Result<String, String> {
    let (shown, mut bytes) = (fetch::shown(place), Vec::new());
    let read = fetch::open(place).and_then(|source| source.take(LOAD_LIMIT + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read {shown}: {}; correct that", Report(&error)))? as u64 > LOAD_LIMIT {
        return Err(format!("{shown} has over {} MiB; split it", LOAD_LIMIT >> 20));
    }
    let text = yaml::decode(&bytes).ok_or_else(|| format!("{shown} is not UTF-8; save it as that"))?;
    check(&text).map_err(|fault| format!("{shown}, {fault}"))?;
    Ok(text)
}

fn check(text: &str) -> Result<(), yaml::Fault> {
    yaml::documents(text).into_iter().try_for_each(|(before, document)| {
        yaml::parse::<serde_json::Value>(document)
            .map(drop)
            .map_err(|fault| yaml::Fault { line: fault.line + before, ..fault })
    })
}

impl Addon {
    /// Blocks. The workstation fetches a URL, since the hosts may have no way to.
    pub fn load(&self) -> Result<String, String> {
        match &self.source {
            Source::Text(text) => Ok(text.clone()),
            Source::Url(url) => load(url),
        }
    }
}

fn plan_name(place: &str) -> String {
    let file = place.split(['?', '#']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let letter = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let stem = format!("up-{}", String::from_iter(file.chars().take_while(|&c| c != '.').take(40).map(letter)));
    stem.trim_end_matches('-').to_owned()
}

pub fn read(top: &mut Section<'_>, folder: &Path) -> Vec<Addon> {
    let mut all = Vec::new();
    if let Some((item, text)) = top.take("addons").and_then(|item| Some((item.clone(), item.text()?))) {
        check(text)
            .unwrap_or_else(|fault| item.log.fault(item.line() + fault.line, format!("`addons`: {}", fault.message)));
        all.push(Addon { name: "up-addons".into(), source: Source::Text(text.to_owned()) });
    }
    let items = top.items("addons_include");
    let stems = Vec::from_iter(items.iter().filter_map(|item| item.text()).map(plan_name).chain(["up-addons".into()]));
    // A name must never pass from one add-on to another, which would delete the first's objects.
    let name = |place: &str| match plan_name(place) {
        stem if stems.iter().filter(|other| **other == stem).count() == 1 => stem,
        stem => format!("{stem}-{:.8}", coracle_pki::sha256_hex(place.as_bytes())),
    };
    for item in &items {
        let addon = item.parse(|place| {
            let source = match place.starts_with("https://") || place.starts_with("http://") {
                _ if all.len() >= MAX_ADDONS => return Err(format!("there are over {MAX_ADDONS} add-ons; join some")),
                true => Source::Url(place.to_owned()),
                false => Source::Text(load(&local_path(folder, place).to_string_lossy())?),
            };
            Ok(Addon { name: name(place), source })
        });
        all.extend(addon);
    }
    top.ignore(&["addon_job_timeout"], "--timeout bounds each step");
    all
}

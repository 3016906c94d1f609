//! Where snapshots are kept. Each is named `<name>-<node>-<Unix time>`.

use std::path::{Path, PathBuf};

use coracle_config::SnapshotSettings;
use coracle_host::files::{self, At};
use jiff::Timestamp;
use tempfile::TempPath;

use crate::s3::Bucket;
use crate::{Error, Source, dump};

const DRAFT: &str = ".draft-";
/// A draft that has not grown for this many seconds belongs to a process that was killed.
const DRAFT_LIFE: u64 = 3600;

pub struct Listed {
    pub name: String,
    /// A `file://` or `s3://` URL.
    pub location: String,
    pub bytes: u64,
    pub created: Timestamp,
}

/// A snapshot on this machine. One that was downloaded goes when this is dropped.
pub struct Fetched {
    pub path: PathBuf,
    _download: Option<TempPath>,
}

pub struct Shelves<'a> {
    settings: &'a SnapshotSettings,
    bucket: Option<Bucket<'a>>,
}

/// What the name has before its time, and that time. Other files have neither.
fn parse_name(name: &str) -> Option<(&str, Timestamp)> {
    let (series, seconds) = name.rsplit_once('-').filter(|_| !name.starts_with('.') && !name.contains('/'))?;
    Some((series, Timestamp::from_second(seconds.parse().ok()?).ok()?))
}

/// All of one series but the newest `keep`.
fn plan_prune(mut all: Vec<Listed>, series: &str, keep: usize) -> Vec<Listed> {
    all.retain(|listed| parse_name(&listed.name).is_some_and(|(found, _)| found == series));
    all.sort_by_key(|listed| listed.created);
    all.truncate(all.len().saturating_sub(keep));
    all
}

fn listed(name: String, location: String, bytes: u64) -> Option<Listed> {
    Some(Listed { created: parse_name(&name)?.1, name, location, bytes })
}

impl<'a> Shelves<'a> {
    pub fn new(settings: &'a SnapshotSettings) -> Self {
        Self { settings, bucket: settings.s3.as_ref().map(Bucket) }
    }

    fn series(&self, name: &str) -> String {
        format!("{name}-{}", self.settings.node)
    }

    /// Gives the snapshot's full name. If only the upload fails, the one on disk stays.
    pub async fn save(&self, source: &Source, name: &str) -> Result<String, Error> {
        let name = self.save_on_disk(&source.connect().await?, &source.prefixes, name).await?;
        if let Some(bucket) = &self.bucket {
            bucket.upload(&name, &self.settings.dir.join(&name)).await?;
        }
        Ok(name)
    }

    pub async fn save_on_disk(
        &self,
        member: &coracle_etcd::Member,
        prefixes: &[String],
        name: &str,
    ) -> Result<String, Error> {
        let dir = &self.settings.dir;
        files::ensure_dir(dir, 0o700)?;
        self.remove_old_drafts()?;
        let (file, draft) = tempfile::Builder::new().prefix(DRAFT).tempfile_in(dir).at("write to", dir)?.into_parts();
        dump(member, prefixes, file, &draft).await?;
        // Later than the rest of its series even if the clock has gone back, or it would be the first to be pruned.
        let series = self.series(name);
        let newest =
            plan_prune(self.list_on_disk()?, &series, 0).pop().map_or(0, |newest| newest.created.as_second() + 1);
        let name = format!("{series}-{}", Timestamp::now().as_second().max(newest));
        draft.persist(dir.join(&name)).map_err(|error| error.error).at("write to", dir)?;
        files::sync_dir(dir)?;
        Ok(name)
    }

    fn remove_old_drafts(&self) -> Result<(), Error> {
        let age = |path: &Path| Some(path.metadata().ok()?.modified().ok()?.elapsed().ok()?.as_secs());
        let is_draft = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DRAFT));
        let all = files::list(&self.settings.dir)?;
        Ok(all
            .iter()
            .filter(|path| is_draft(path) && age(path) > Some(DRAFT_LIFE))
            .try_for_each(|path| files::ensure_absent(path))?)
    }

    pub fn list_on_disk(&self) -> Result<Vec<Listed>, Error> {
        let describe = |path: PathBuf| {
            let bytes = path.metadata().ok().filter(|found| found.is_file())?.len();
            listed(path.file_name()?.to_str()?.to_owned(), format!("file://{}", path.display()), bytes)
        };
        Ok(files::list(&self.settings.dir)?.into_iter().filter_map(describe).collect())
    }

    async fn list_in_bucket(&self) -> Result<Vec<Listed>, Error> {
        let Some(bucket) = &self.bucket else { return Ok(Vec::new()) };
        Ok(bucket
            .list()
            .await?
            .into_iter()
            .filter_map(|(name, bytes)| listed(name.clone(), bucket.location(&name), bytes))
            .collect())
    }

    /// Oldest first.
    pub async fn list(&self) -> Result<Vec<Listed>, Error> {
        let mut all = self.list_on_disk()?;
        all.extend(self.list_in_bucket().await?);
        all.sort_by_key(|listed| listed.created);
        Ok(all)
    }

    async fn remove(&self, listed: &Listed) -> Result<(), Error> {
        match &self.bucket {
            Some(bucket) if listed.location.starts_with("s3:") => bucket.delete(&listed.name).await,
            _ => Ok(files::ensure_absent(&self.settings.dir.join(&listed.name))?),
        }
    }

    /// Deletes every copy of these, or if one is unknown, nothing. Gives their locations.
    pub async fn delete(&self, names: &[String]) -> Result<Vec<String>, Error> {
        let mut all = self.list().await?;
        if let Some(unknown) = names.iter().find(|name| all.iter().all(|listed| listed.name != **name)) {
            return Err(Error::NotFound(unknown.clone()));
        }
        all.retain(|listed| names.contains(&listed.name));
        self.remove_all(all).await
    }

    async fn remove_all(&self, doomed: Vec<Listed>) -> Result<Vec<String>, Error> {
        for listed in &doomed {
            self.remove(listed).await?;
        }
        Ok(doomed.into_iter().map(|listed| listed.location).collect())
    }

    /// Deletes this node's snapshots of one name, beyond the retention. Gives their locations.
    pub async fn prune(&self, name: &str) -> Result<Vec<String>, Error> {
        let series = self.series(name);
        let mut removed = self.remove_all(plan_prune(self.list_on_disk()?, &series, self.settings.retention)).await?;
        if let Some(Bucket(s3)) = &self.bucket {
            removed.extend(self.remove_all(plan_prune(self.list_in_bucket().await?, &series, s3.retention)).await?);
        }
        Ok(removed)
    }

    /// `wanted` is a path, or the name of a snapshot on disk or in the bucket.
    pub async fn fetch(&self, wanted: &str) -> Result<Fetched, Error> {
        if let Some(path) = [wanted.into(), self.settings.dir.join(wanted)].into_iter().find(|path| path.is_file()) {
            return Ok(Fetched { path, _download: None });
        }
        let bucket = self
            .bucket
            .as_ref()
            .filter(|_| parse_name(wanted).is_some())
            .ok_or_else(|| Error::NotFound(wanted.into()))?;
        // Not in the data dir, which a refused restore leaves as it was, and not in /tmp, which may be memory.
        let dir = Path::new("/var/tmp");
        let (file, download) =
            tempfile::Builder::new().prefix(&format!("{wanted}.")).tempfile_in(dir).at("write to", dir)?.into_parts();
        bucket.download(wanted, file, &download).await?;
        Ok(Fetched { path: download.to_path_buf(), _download: Some(download) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_spares_the_newest_and_every_other_series() {
        let names =
            ["daily-a-100", "daily-a-9", "daily-a-20", "daily-a-1-5", "daily-b-1", "on-demand-a-1", "notes.txt"];
        let all = names.iter().filter_map(|name| listed((*name).into(), String::new(), 0)).collect();
        assert_eq!(
            Vec::from_iter(plan_prune(all, "daily-a", 1).into_iter().map(|listed| listed.name)),
            ["daily-a-9", "daily-a-20"]
        );
    }
}

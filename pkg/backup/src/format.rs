//! Format 1 of a snapshot.
//!
//! The line `coracle snapshot 1`, one zstd frame, and the SHA-256 of those two. The frame holds a JSON [`Header`] on one
//! line, and then for each key its length, its value's length and its lease's seconds left (big-endian, of 4, 4 and 8
//! bytes), the key and the value.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use coracle_etcd::Item;
use coracle_host::files::At;
use serde::{Deserialize, Serialize};

use crate::Error;

const FAMILY: &[u8] = b"coracle snapshot ";
const MAGIC: &[u8] = b"coracle snapshot 1\n";
const LEVEL: i32 = 3;
/// Far more than etcd accepts.
const MAX_FIELD_BYTES: u32 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub revision: i64,
}

struct Hashing<W>(W, Context);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub(crate) struct Writer(zstd::Encoder<'static, Hashing<File>>);

impl Writer {
    pub fn new(file: File, header: &Header) -> io::Result<Self> {
        let mut file = Hashing(file, Context::new(&SHA256));
        file.write_all(MAGIC)?;
        let mut frame = zstd::Encoder::new(file, LEVEL)?;
        writeln!(frame, "{}", serde_json::to_string(header)?)?;
        Ok(Self(frame))
    }

    pub fn add(&mut self, Item { key, value, ttl }: &Item) -> io::Result<()> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).map(u32::to_be_bytes).map_err(io::Error::other);
        [&length(key)?[..], &length(value)?, &ttl.to_be_bytes(), key, value]
            .into_iter()
            .try_for_each(|part| self.0.write_all(part))
    }

    pub fn finish(self) -> io::Result<()> {
        let Hashing(mut file, hash) = self.0.finish()?;
        file.write_all(hash.finish().as_ref())?;
        file.sync_all()
    }
}

/// A snapshot whose checksum holds. It stays open, so what is read is what was checked.
pub struct Snapshot {
    pub header: Header,
    path: PathBuf,
    file: File,
    frame_bytes: u64,
}

impl Snapshot {
    /// Reads all of the file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut file = File::open(path).at("read", path)?;
        let (size, mut start) = (file.metadata().at("read", path)?.len(), Vec::new());
        (&file).take(MAGIC.len() as u64).read_to_end(&mut start).at("read", path)?;
        if !MAGIC.starts_with(&start) {
            return Err(if start.starts_with(FAMILY) {
                Error::NewerFormat(path.into())
            } else {
                Error::Foreign(path.into())
            });
        }
        let frame_bytes =
            size.checked_sub((MAGIC.len() + SHA256_OUTPUT_LEN) as u64).ok_or(Error::Damaged(path.into()))?;
        let (mut hashing, mut stored) = (Hashing(io::sink(), Context::new(&SHA256)), [0; SHA256_OUTPUT_LEN]);
        io::copy(&mut start.chain((&file).take(frame_bytes)), &mut hashing).at("read", path)?;
        file.read_exact(&mut stored).at("read", path)?;
        if hashing.1.finish().as_ref() != stored {
            return Err(Error::Damaged(path.into()));
        }
        let mut snapshot = Self { header: Header { revision: 0 }, path: path.into(), file, frame_bytes };
        snapshot.header = snapshot.frame().map(|(header, _)| header).at("read", path)?;
        Ok(snapshot)
    }

    fn frame(&mut self) -> io::Result<(Header, impl BufRead + Send)> {
        self.file.seek(io::SeekFrom::Start(MAGIC.len() as u64))?;
        let (mut frame, mut line) =
            (BufReader::new(zstd::Decoder::new((&self.file).take(self.frame_bytes))?), String::new());
        (&mut frame).take(4096).read_line(&mut line)?;
        Ok((serde_json::from_str(&line)?, frame))
    }

    pub fn items(&mut self) -> Result<impl Iterator<Item = Result<Item, Error>> + Send, Error> {
        let path = self.path.clone();
        let (_, mut frame) = self.frame().at("read", &path)?;
        Ok(std::iter::from_fn(move || read_item(&mut frame).at("read", &path).map_err(Error::from).transpose()))
    }

    /// Goes through every key, and gives the value of this one.
    pub fn find(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.items()?.try_fold(None, |found, item| item.map(|item| found.or((item.key == key).then_some(item.value))))
    }
}

fn read_item(frame: &mut impl BufRead) -> io::Result<Option<Item>> {
    fn array<const N: usize>(frame: &mut impl Read) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        frame.read_exact(&mut bytes).map(|()| bytes)
    }
    if frame.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (lengths, ttl) =
        ([u32::from_be_bytes(array(frame)?), u32::from_be_bytes(array(frame)?)], i64::from_be_bytes(array(frame)?));
    if lengths.iter().any(|&length| length > MAX_FIELD_BYTES) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let [mut key, mut value] = lengths.map(|length| vec![0; length as usize]);
    frame.read_exact(&mut key)?;
    frame.read_exact(&mut value)?;
    Ok(Some(Item { key, value, ttl }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_reads_back_whole_and_any_damage_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        let items = [
            Item { key: b"a\0".into(), value: vec![7; 100_000], ttl: 0 },
            Item { key: b"b".into(), value: vec![], ttl: 60 },
        ];
        let mut writer = Writer::new(File::create(&path).unwrap(), &Header { revision: 9 }).unwrap();
        items.iter().for_each(|item| writer.add(item).unwrap());
        writer.finish().unwrap();
        let mut snapshot = Snapshot::open(&path).unwrap();
        assert_eq!((snapshot.header.revision, snapshot.find(b"b").unwrap()), (9, Some(vec![])));
        assert!(snapshot.items().unwrap().map(Result::unwrap).eq(items));

        let whole = std::fs::read(&path).unwrap();
        let open = |bytes: &[u8]| std::fs::write(&path, bytes).map(|()| Snapshot::open(&path).err()).unwrap();
        for at in 0..whole.len() {
            assert!(matches!(open(&whole[..at]), Some(Error::Damaged(_))), "cut at {at}");
            assert!(open(&[&whole[..at], &[!whole[at]], &whole[at + 1..]].concat()).is_some(), "changed at {at}");
        }
        assert!(matches!(open(b"coracle snapshot 2\n"), Some(Error::NewerFormat(_))));
    }
}

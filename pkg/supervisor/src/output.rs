//! What children print.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tokio::sync::oneshot;
use tracing::debug;

/// Longer lines are split.
const LINE_LIMIT: u64 = 16 << 10;
const LAST_WORDS_LIMIT: usize = 500;

/// A log of at most [`Self::LIMIT`] bytes, with one predecessor of the same size in `<path>.1`.
#[derive(Debug)]
pub struct RotatingLog {
    path: PathBuf,
    file: File,
    size: u64,
}

impl RotatingLog {
    pub const LIMIT: u64 = 4 << 20;

    pub fn open(path: PathBuf) -> io::Result<Self> {
        let file = File::options().create(true).append(true).mode(0o600).open(&path)?;
        Ok(Self { size: file.metadata()?.len(), path, file })
    }
}

impl Write for RotatingLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.size + bytes.len() as u64 > Self::LIMIT {
            // A device or a link to one, such as /dev/stdout, must stay where it is.
            if fs::symlink_metadata(&self.path).is_ok_and(|found| found.is_file()) {
                fs::rename(&self.path, self.path.with_added_extension("1"))?;
            }
            *self = Self::open(self.path.clone())?;
        }
        let written = self.file.write(bytes)?;
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The line that best explains an exit: the first that announces a crash, or else the last one.
#[derive(Default)]
struct LastWords {
    line: String,
    crashed: bool,
}

impl LastWords {
    fn hear(&mut self, line: &str) {
        if !self.crashed && !line.trim().is_empty() {
            // glog's fatal lines start with an F and the date.
            let is_fatal = line.strip_prefix('F').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
            self.crashed = is_fatal || line.starts_with("panic: ") || line.starts_with("fatal error: ");
            self.line = line.trim().chars().take(LAST_WORDS_LIMIT).collect();
        }
    }
}

/// Copies `pipe` to the log until it closes, and then gives the last words.
/// It runs on a thread of its own, so that a stalled disk holds up only this program.
pub fn copy_to_log(component: &'static str, pipe: PipeReader, log: PathBuf) -> io::Result<oneshot::Receiver<String>> {
    let (done, drained) = oneshot::channel();
    let copy = move || {
        // The pipe is drained even when the disk is full: the program matters more than its log.
        let mut log = RotatingLog::open(log).ok();
        let (mut pipe, mut line, mut last) = (BufReader::new(pipe), Vec::new(), LastWords::default());
        while pipe.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
            let _ = log.as_mut().map(|log| log.write_all(&line));
            let text = String::from_utf8_lossy(&line);
            debug!("[{component}] {}", text.trim_end());
            last.hear(&text);
            line.clear();
        }
        let _ = done.send(last.line);
    };
    std::thread::Builder::new().name("log".into()).spawn(copy)?;
    Ok(drained)
}

pub fn load_last_words(log: &Path) -> String {
    let mut tail = Vec::new();
    let _ = File::open(log).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LINE_LIMIT)))?;
        file.take(LINE_LIMIT).read_to_end(&mut tail)
    });
    let mut last = LastWords::default();
    String::from_utf8_lossy(&tail).lines().for_each(|line| last.hear(line));
    last.line
}

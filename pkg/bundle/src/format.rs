//! The trailer: the archive's SHA-256 (32 bytes), its length (8, big-endian), the format (4) and a magic (8).

use std::io::{self, Read};

use aws_lc_rs::digest::{Context, SHA256};

pub const FORMAT: u32 = 1;
pub const TRAILER_LEN: usize = 52;
const MAGIC: [u8; 8] = *b"CORACLE\n";

/// The archive's first entry, with one `size path` line for each file and link.
pub const MANIFEST: &str = "MANIFEST";
/// The decoder's memory is about two to the power of this.
pub const WINDOW_LOG: u32 = 26;

#[derive(Debug)]
pub struct Trailer {
    pub digest: [u8; 32],
    pub length: u64,
    pub format: u32,
}

impl Trailer {
    pub fn encode(&self) -> Vec<u8> {
        [&self.digest[..], &self.length.to_be_bytes(), &self.format.to_be_bytes(), &MAGIC].concat()
    }

    pub fn decode(bytes: &[u8; TRAILER_LEN]) -> Option<Self> {
        let (digest, rest) = bytes.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (format, magic) = rest.split_first_chunk()?;
        let trailer =
            Self { digest: *digest, length: u64::from_be_bytes(*length), format: u32::from_be_bytes(*format) };
        (magic == MAGIC).then_some(trailer)
    }
}

pub fn digest(mut input: impl Read) -> io::Result<[u8; 32]> {
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; 1 << 16];
    loop {
        match input.read(&mut buffer)? {
            0 => return context.finish().as_ref().try_into().map_err(io::Error::other),
            count => context.update(&buffer[..count]),
        }
    }
}

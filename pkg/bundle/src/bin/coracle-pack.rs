//! The build's packer: `coracle-pack FOLDER OUTPUT LEVEL`. Appending OUTPUT to the binary makes `dist/coracle`.

use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [source, output, level] = &args[..] else { return Err("usage: coracle-pack FOLDER OUTPUT LEVEL".into()) };
    Ok(coracle_bundle::pack(Path::new(source), Path::new(output), level.parse()?)?)
}

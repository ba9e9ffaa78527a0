//! Unpacks a package's files. None of its scripts runs.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::path::Path;

use lzma_rust2::XzReader;

use crate::error::{Context, Error};
use crate::root::foreign::Unpacker;
use crate::root::foreign::compression::decoded;
use crate::root::tree::Tree;

pub(crate) fn unpack(package: &Path, tree: &Tree) -> Result<(), Error> {
    let unpack = || {
        let mut unpacker = Unpacker::new(tree)?;
        let mut members = ar::Archive::new(BufReader::new(File::open(package)?));
        while let Some(member) = members.next_entry().transpose()? {
            match member.header().identifier() {
                b"data.tar.xz" => return unpacker.package(&mut XzReader::new(member, true)),
                name if name.starts_with(b"data.tar") => {
                    return unpacker.package(&mut decoded(member)?);
                }
                _ => {}
            }
        }
        Err(io::Error::new(ErrorKind::InvalidData, "it has no data.tar"))
    };
    unpack().context("unpack a Debian package into", tree.path())
}

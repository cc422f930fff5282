//! The headers of tar entries.

use std::path::Path;

use blockio::{ALIGNMENT, Buffer};
use tar::{EntryType, Header};

use crate::{Attributes, path};

pub const TAR_BLOCK_BYTES: usize = 512;
/// The longest name or link target that PostgreSQL's tar reader takes.
pub const USTAR_NAME_BYTES_MAX: usize = 99;
/// The shortest pax comment that we write, with room for the digits of any length.
const COMMENT_BYTES_MIN: usize = 16;

pub enum TarEntryKind<'a> {
    Directory,
    Symlink(&'a Path),
    File { size: u64 },
}

pub struct TarEntry<'a> {
    pub name: &'a [u8],
    pub kind: TarEntryKind<'a>,
    pub attributes: Attributes,
}

impl TarEntry<'_> {
    fn link_target(&self) -> &[u8] {
        match self.kind {
            TarEntryKind::Symlink(target) => path::bytes(target),
            _ => b"",
        }
    }

    pub fn fits_ustar(&self) -> bool {
        self.name.len().max(self.link_target().len()) <= USTAR_NAME_BYTES_MAX
    }

    /// Appends the header, with a pax extension only if the names need one.
    pub fn write_header(&self, out: &mut Buffer) {
        self.write_with(self.pax_records(), out);
    }

    /// Appends a header that ends on an [`ALIGNMENT`] boundary of `out`. The padding is a pax
    /// comment, because tar takes zeros for the end of the archive.
    pub fn write_header_aligned(&self, out: &mut Buffer) {
        let mut records = self.pax_records();
        if !records.is_empty() || !(out.len() + TAR_BLOCK_BYTES).is_multiple_of(ALIGNMENT) {
            let fixed = out.len() + 2 * TAR_BLOCK_BYTES + records.len();
            let length = (fixed + COMMENT_BYTES_MIN).next_multiple_of(ALIGNMENT) - fixed;
            let start = format!("{length} comment=");
            records.extend(format!("{start:-<width$}\n", width = length - 1).bytes());
        }
        self.write_with(records, out);
    }

    fn pax_records(&self) -> Vec<u8> {
        let mut records = Vec::new();
        for (key, value) in [("path", self.name), ("linkpath", self.link_target())] {
            if value.len() > USTAR_NAME_BYTES_MAX {
                // The length counts its own digits.
                let rest = key.len() + value.len() + " =\n".len();
                let length = rest + (rest + rest.to_string().len()).to_string().len();
                records.extend([format!("{length} {key}=").as_bytes(), value, b"\n"].concat());
            }
        }
        records
    }

    fn write_with(&self, records: Vec<u8>, out: &mut Buffer) {
        if !records.is_empty() {
            out.extend_from_slice(
                self.header(b"PaxHeader", EntryType::XHeader, records.len() as u64).as_bytes(),
            );
            out.extend_from_slice(&records);
            out.pad_to(TAR_BLOCK_BYTES);
        }
        let (entry_type, size) = match self.kind {
            TarEntryKind::Directory => (EntryType::Directory, 0),
            TarEntryKind::Symlink(_) => (EntryType::Symlink, 0),
            TarEntryKind::File { size } => (EntryType::Regular, size),
        };
        out.extend_from_slice(self.header(self.name, entry_type, size).as_bytes());
    }

    fn header(&self, name: &[u8], entry_type: EntryType, size: u64) -> Header {
        let mut header = Header::new_ustar();
        let fields = header.as_old_mut();
        for (field, value) in [(&mut fields.name, name), (&mut fields.linkname, self.link_target())]
        {
            let length = value.len().min(USTAR_NAME_BYTES_MAX);
            field[..length].copy_from_slice(&value[..length]);
        }
        header.set_entry_type(entry_type);
        header.set_size(size);
        header.set_mode(self.attributes.mode.0);
        header.set_uid(self.attributes.user.into());
        header.set_gid(self.attributes.group.into());
        header.set_mtime(self.attributes.modified.max(0) as u64);
        header.set_cksum();
        header
    }
}

#[cfg(test)]
mod tests {
    use blockio::Mode;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_tar_reader_finds_the_names_and_aligned_payloads(names in prop::collection::vec("[a-z]{1,1200}", 1..6)) {
            let attributes = Attributes { mode: Mode(0o600), user: 0, group: 0, modified: 1, nanoseconds: 0 };
            let mut bytes = Buffer::default();
            for name in &names {
                let kind = TarEntryKind::File { size: 3 * name.len() as u64 };
                TarEntry { name: name.as_bytes(), kind, attributes }.write_header_aligned(&mut bytes);
                bytes.extend_from_slice(name.repeat(3).as_bytes());
                bytes.pad_to(TAR_BLOCK_BYTES);
            }
            let mut archive = tar::Archive::new(&bytes[..]);
            let found: Vec<_> = archive.entries().unwrap().map(Result::unwrap)
                .map(|tar_entry| (tar_entry.path_bytes().into_owned(), tar_entry.raw_file_position() % 4096))
                .collect();
            prop_assert_eq!(found, names.iter().map(|name| (name.clone().into_bytes(), 0)).collect::<Vec<_>>());
        }
    }
}

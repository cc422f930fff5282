//! Finding a superuser in a cluster's files, for connecting to a copy of it.

use crate::decode::{u32_at, until_nul};
use crate::page::{Bounds, LinePointer};
use crate::{BLOCK_BYTES, Oid};

/// Says in which files the shared catalogs lie.
pub const MAP_PATH: &str = "global/pg_filenode.map";
const AUTHID: Oid = Oid(1260);
const NAME_BYTES: usize = 64;

/// The number of the file of `pg_authid` in `global`.
pub fn file_number(map: &[u8]) -> Option<Oid> {
    let mut pairs = map.get(8..)?.chunks_exact(8);
    pairs.find(|pair| u32_at(pair, 0) == AUTHID.0).map(|pair| Oid(u32_at(pair, 4)))
}

/// The superusers that may log in. Old row versions count too, so some may no longer exist.
pub fn superusers(file: &[u8]) -> Vec<String> {
    let mut names = Vec::new();
    for page in file.as_chunks::<BLOCK_BYTES>().0 {
        let Some(bounds) = page.first_chunk().and_then(Bounds::parse) else { continue };
        let pointers = page[bounds.pointers()].as_chunks().0.iter();
        let rows =
            pointers.filter_map(|bytes| page.get(LinePointer(u32::from_le_bytes(*bytes)).item()));
        names.extend(rows.filter_map(superuser));
    }
    names
}

/// After the tuple's header come the OID, the name, and then flags, from rolsuper to rolcanlogin.
fn superuser(row: &[u8]) -> Option<String> {
    let columns = row.get(usize::from(*row.get(22)?) + 4..)?;
    let (name, flags) = columns.split_at_checked(NAME_BYTES)?;
    let name = until_nul(name);
    matches!(flags, [1, _, _, _, 1, ..]).then(|| String::from_utf8_lossy(name).into_owned())
}

//! Ranges of objects that are on their way.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore};
use tokio::sync::OnceCell;

use super::request::patiently;

/// A range that whoever comes first fetches.
pub struct Fetch {
    pub key: Key,
    pub range: Range<u64>,
    /// With the size of the object.
    result: OnceCell<(Bytes, u64)>,
}

impl Fetch {
    pub fn new(key: &Key, range: Range<u64>) -> Arc<Self> {
        Arc::new(Self { key: key.clone(), range, result: OnceCell::new() })
    }

    pub fn covers(&self, key: &Key, range: &Range<u64>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end && self.key == *key
    }

    pub async fn get(&self, store: &impl ObjectStore) -> io::Result<&(Bytes, u64)> {
        let request = || async {
            let answer = store
                .get_opts(&self.key, GetOptions::new().with_range(Some(self.range.clone())))
                .await?;
            let size = answer.meta.size;
            Ok((answer.bytes().await?, size))
        };
        self.result.get_or_try_init(|| patiently(request)).await
    }
}

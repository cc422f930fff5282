//! The XML that S3 sends and takes.

use jiff::Timestamp;
use quick_xml::escape::escape;
use serde::Deserialize;

use crate::Metadata;
use crate::remote::backend::{
    Attempted, FolderEntry, ListingPage, ObjectVersion, Setback, VersionedKey,
};
use crate::remote::http::{Complaint, bare_tag};

const NAMESPACE: &str = r#"xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct KeyListing {
    #[serde(default)]
    is_truncated: bool,
    next_continuation_token: Option<String>,
    #[serde(default)]
    contents: Vec<ListedKey>,
    #[serde(default)]
    common_prefixes: Vec<ListedPrefix>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedKey {
    key: String,
    size: u64,
    last_modified: Timestamp,
    e_tag: Option<String>,
    #[serde(default)]
    storage_class: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedPrefix {
    prefix: String,
}

impl KeyListing {
    pub fn into_page(self) -> Attempted<ListingPage<FolderEntry>> {
        let files = self.contents.into_iter().map(|it| FolderEntry {
            metadata: match it.key.ends_with('/') {
                true => Metadata::of_prefix(),
                false => Metadata::of_object(it.size, it.last_modified.as_second()),
            },
            tag: it.e_tag.as_deref().map(bare_tag).filter(|tag| !tag.is_empty()),
            is_cold: ["GLACIER", "DEEP_ARCHIVE"].contains(&&*it.storage_class),
            name: it.key,
        });
        let folder = |it: ListedPrefix| FolderEntry::of(it.prefix, Metadata::of_prefix());
        let entries = files.chain(self.common_prefixes.into_iter().map(folder)).collect();
        let next = self.next_continuation_token.filter(|token| !token.is_empty());
        Ok(ListingPage { entries, next: going_on(self.is_truncated, next)? })
    }
}

/// A part of a listing must never pass for all of it.
fn going_on<C>(is_truncated: bool, next: Option<C>) -> Attempted<Option<C>> {
    let lost =
        || Setback::other("the store cuts its listing short, and does not say where it goes on");
    is_truncated.then(|| next.ok_or_else(lost)).transpose()
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct VersionListing {
    #[serde(default)]
    is_truncated: bool,
    next_key_marker: Option<String>,
    next_version_id_marker: Option<String>,
    #[serde(default)]
    version: Vec<ListedVersion>,
    #[serde(default)]
    delete_marker: Vec<ListedVersion>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedVersion {
    key: String,
    version_id: String,
    is_latest: bool,
    #[serde(default)]
    e_tag: String,
}

impl VersionListing {
    pub fn into_page(self) -> Attempted<ListingPage<ObjectVersion, VersionedKey>> {
        let entry = |it: ListedVersion, has_content: bool| ObjectVersion {
            tag: has_content.then(|| bare_tag(&it.e_tag)),
            is_latest: it.is_latest,
            id: VersionedKey { key: it.key, version: Some(it.version_id) },
        };
        let markers = self.delete_marker.into_iter().map(|it| entry(it, false));
        let entries = self.version.into_iter().map(|it| entry(it, true)).chain(markers).collect();
        let version = self.next_version_id_marker.filter(|id| !id.is_empty());
        let next = self
            .next_key_marker
            .filter(|key| !key.is_empty())
            .map(|key| VersionedKey { key, version });
        Ok(ListingPage { entries, next: going_on(self.is_truncated, next)? })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BegunUpload {
    pub upload_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Deletions {
    #[serde(default)]
    pub error: Vec<Complaint>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct LockConfiguration {
    pub object_lock_enabled: Option<String>,
}

pub fn completion(receipts: &[String]) -> String {
    let part = |(number, tag): (u32, &String)| {
        format!("<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag></Part>", escape(tag))
    };
    let parts: String = (1..).zip(receipts).map(part).collect();
    format!("<CompleteMultipartUpload {NAMESPACE}>{parts}</CompleteMultipartUpload>")
}

pub fn deletion(targets: &[VersionedKey]) -> String {
    let object = |VersionedKey { key, version }: &VersionedKey| {
        let version = version.as_ref().map(|id| format!("<VersionId>{}</VersionId>", escape(id)));
        format!("<Object><Key>{}</Key>{}</Object>", escape(key), version.unwrap_or_default())
    };
    format!(
        "<Delete {NAMESPACE}><Quiet>true</Quiet>{}</Delete>",
        String::from_iter(targets.iter().map(object))
    )
}

pub fn retention(mode: &str, until: Timestamp) -> String {
    format!(
        "<Retention {NAMESPACE}><Mode>{}</Mode><RetainUntilDate>{until:.0}</RetainUntilDate></Retention>",
        escape(mode)
    )
}

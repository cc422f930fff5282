//! Azure Blob storage, with block blobs.

mod account;

use std::io::{self, ErrorKind};
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, StatusCode};
use nix::errno::Errno;
use reqsign_core::hash::base64_encode;
use serde::Deserialize;

use self::account::AzureAccount;
use super::backend::{
    Attempted, Backend, BackendTraits, Draft, DraftPart, FolderEntry, ListingPage, MEBIBYTE,
    ObjectBytes, ObjectRole, Setback, VersionedKey, unless_missing,
};
use super::flat::{self, KeySpace};
use super::http::{Complaint, HttpReply, HttpRequest, bare_tag};
use super::settings::LocationSettings;
use crate::Metadata;

pub struct AzureContainer {
    account: AzureAccount,
    tier: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BlobListing {
    blobs: ListedBlobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedBlobs {
    #[serde(default)]
    blob: Vec<ListedBlob>,
    #[serde(default)]
    blob_prefix: Vec<ListedBlobPrefix>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedBlobPrefix {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedBlob {
    name: String,
    properties: BlobProperties,
}

#[derive(Deserialize)]
struct BlobProperties {
    #[serde(rename = "Content-Length")]
    bytes: u64,
    #[serde(rename = "Last-Modified")]
    modified: String,
    #[serde(rename = "Etag")]
    tag: Option<String>,
    #[serde(rename = "AccessTier")]
    tier: Option<String>,
    /// With a hierarchical namespace, a directory is a blob too.
    #[serde(rename = "ResourceType")]
    kind: Option<String>,
}

impl ListedBlob {
    fn into_entry(self) -> Attempted<FolderEntry> {
        let BlobProperties { bytes, modified, tag, tier, kind } = self.properties;
        let unreadable = |_| Setback::other("the store lists a time that cannot be read");
        let modified = jiff::fmt::rfc2822::parse(&modified).map_err(unreadable)?.timestamp();
        let metadata = match kind.is_some_and(|kind| kind == "directory") {
            true => Metadata::of_prefix(),
            false => Metadata::of_object(bytes, modified.as_second()),
        };
        Ok(FolderEntry {
            name: self.name,
            metadata,
            tag: tag.as_deref().map(bare_tag),
            is_cold: tier.is_some_and(|it| it == "Archive"),
        })
    }
}

impl AzureContainer {
    pub fn new(name: &str, settings: &LocationSettings) -> io::Result<Self> {
        let tier = settings.storage_class.as_ref().and_then(|tier| tier.split_at_checked(1));
        let tier =
            tier.map(|(first, rest)| first.to_ascii_uppercase() + &rest.to_ascii_lowercase());
        Ok(Self { account: AzureAccount::new(name, settings)?, tier })
    }

    /// Gives nothing for a range past the end.
    async fn exchange(&self, request: HttpRequest) -> Attempted<Option<HttpReply>> {
        let (reply, used) = self.account.send(&request).await?;
        let Some(mut complaint) = reply.complaint(request.key.is_some()) else {
            return Ok(Some(reply));
        };
        if let Some(code) = reply.header("x-ms-error-code") {
            complaint.code = code.into();
        }
        let said = complaint.in_words(reply.status, &[used.secret()]);
        match reply.status.as_u16() {
            416 => Ok(None),
            401 | 403 if self.account.has_other_keys(&used).await => Err(Setback::Passing(said)),
            _ if reply.is_passing(&complaint) => Err(Setback::Passing(said)),
            _ => Err(self.refusal(reply.status, &complaint, said)),
        }
    }

    fn refusal(&self, status: StatusCode, complaint: &Complaint, said: String) -> Setback {
        let (name, advice) = (complaint.name(status), &self.account.advice);
        match (status.as_u16(), complaint.code.as_str()) {
            (_, "InternalError" | "Md5Mismatch" | "OperationTimedOut" | "ServerBusy") => {
                Setback::Passing(said)
            }
            (_, "BlobNotFound" | "PathNotFound") => Errno::ENOENT.into(),
            (404, _) => Setback::other(format!(
                "there is no such container\nhint: Create it, or check the account. {advice}"
            )),
            (_, "BlobArchived" | "BlobBeingRehydrated") => Setback::other(
                "it is in the archive tier\nhint: Have it rehydrated, as with `az storage blob set-tier`.",
            ),
            (_, code) if code.starts_with("BlobImmutable") => {
                Setback::refused(ErrorKind::PermissionDenied, "an immutability policy protects it")
            }
            (_, "AuthorizationPermissionMismatch" | "InsufficientAccountPermissions") => {
                Setback::refused(
                    ErrorKind::PermissionDenied,
                    format!(
                        "the store refuses ({name})\nhint: Check the rights of the token or the role."
                    ),
                )
            }
            (401 | 403, _) => Setback::other(format!(
                "the store refuses the credentials ({name})\nhint: {advice}"
            )),
            _ => Setback::other(said),
        }
    }

    async fn send(&self, request: HttpRequest) -> Attempted<HttpReply> {
        self.exchange(request).await?.ok_or_else(|| Setback::other("the store answers 416"))
    }

    /// Whatever answers a write in another way has not stored anything.
    async fn create(&self, request: HttpRequest) -> Attempted<()> {
        match self.send(request).await?.status {
            StatusCode::CREATED => Ok(()),
            status => {
                Err(Setback::Passing(format!("the store answers a write with {}", status.as_u16())))
            }
        }
    }

    /// The request that makes a blob appear.
    fn publishing(&self, draft: &Draft) -> HttpRequest {
        let tier = self.tier.clone().filter(|_| draft.role == ObjectRole::Stored);
        HttpRequest::new(Method::PUT, Some(&draft.key))
            .headers(tier.map(|tier| ("x-ms-access-tier", tier)))
    }

    async fn delete(&self, key: &str) -> Attempted<()> {
        unless_missing(self.send(HttpRequest::new(Method::DELETE, Some(key))).await.map(drop))
    }
}

#[async_trait]
impl KeySpace for AzureContainer {
    async fn page(
        &self,
        prefix: &str,
        from: Option<String>,
    ) -> Attempted<ListingPage<FolderEntry>> {
        let request = HttpRequest::new(Method::GET, None)
            .query("restype", "container")
            .query("comp", "list")
            .query("delimiter", "/")
            .maybe_query("prefix", Some(prefix.to_owned()).filter(|it| !it.is_empty()))
            .maybe_query("marker", from);
        let BlobListing { blobs, next_marker } =
            self.send(request).await?.document("EnumerationResults")?;
        let folder = |it: ListedBlobPrefix| Ok(FolderEntry::of(it.name, Metadata::of_prefix()));
        let entries = blobs
            .blob
            .into_iter()
            .map(ListedBlob::into_entry)
            .chain(blobs.blob_prefix.into_iter().map(folder));
        Ok(ListingPage {
            entries: entries.collect::<Attempted<_>>()?,
            next: next_marker.filter(|it| !it.is_empty()),
        })
    }

    async fn get(&self, key: &str, range: &Range<u64>) -> Attempted<Option<ObjectBytes>> {
        self.exchange(HttpRequest::of_range(key, range))
            .await?
            .map(|it| it.excerpt(range))
            .transpose()
    }
}

#[async_trait]
impl Backend for AzureContainer {
    fn traits(&self) -> BackendTraits {
        BackendTraits {
            parts_max: 50_000,
            part_bytes_min: MEBIBYTE,
            part_bytes_usual: 8 * MEBIBYTE,
            part_bytes_max: 32 * MEBIBYTE,
            removals_max: 1,
            silence_max: None,
            advice: "\nhint: If the store is up, check the name of the account, and its endpoint.",
        }
    }

    async fn stat(&self, key: &str) -> Attempted<Metadata> {
        flat::stat(self, key).await
    }

    async fn list(&self, key: &str, from: Option<String>) -> Attempted<ListingPage<FolderEntry>> {
        flat::list(self, key, from).await
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Attempted<ObjectBytes> {
        flat::read(self, key, range).await
    }

    async fn put(&self, draft: &Draft, bytes: Bytes) -> Attempted<()> {
        self.create(self.publishing(draft).header("x-ms-blob-type", "BlockBlob").body(bytes)).await
    }

    async fn begin(&self, draft: &Draft) -> Attempted<String> {
        Ok(draft.stamp.clone())
    }

    /// All blocks of a blob need ids of one length. The stamp keeps two drafts apart.
    async fn put_part(&self, draft: &Draft, id: &str, part: &DraftPart) -> Attempted<String> {
        let block = base64_encode(format!("{id}{:08}", part.index).as_bytes());
        let request = HttpRequest::new(Method::PUT, Some(&draft.key)).query("comp", "block");
        self.create(request.query("blockid", &block).body(part.bytes.clone())).await.map(|()| block)
    }

    /// `Latest` also finds the blocks that an earlier attempt has committed.
    async fn complete(&self, draft: &Draft, _: &str, receipts: &[String], _: u64) -> Attempted<()> {
        let blocks: String =
            receipts.iter().map(|block| format!("<Latest>{block}</Latest>")).collect();
        let list =
            format!(r#"<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>"#);
        self.create(self.publishing(draft).query("comp", "blocklist").body(list)).await
    }

    /// There is no such call. Azure drops the blocks after a week.
    async fn abort(&self, _: &Draft, _: &str) -> Attempted<()> {
        Ok(())
    }

    async fn remove(&self, targets: &[VersionedKey]) -> Attempted<()> {
        for target in targets {
            self.delete(&target.key).await?;
        }
        Ok(())
    }

    /// Only an account with a hierarchical namespace has any.
    async fn remove_directory(&self, key: &str) -> Attempted<()> {
        match key.is_empty() {
            true => Ok(()),
            false => self
                .delete(key)
                .await
                .or_else(|it| if matches!(it, Setback::Final(_)) { Ok(()) } else { Err(it) }),
        }
    }
}

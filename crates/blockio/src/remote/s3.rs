//! Amazon S3, and the stores that speak its protocol.

mod account;
mod documents;
mod locking;
mod profile_files;
mod refusal;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, StatusCode};

use self::account::S3Account;
use self::documents::{BegunUpload, Deletions, KeyListing};
use super::backend::{
    Attempted, Backend, BackendTraits, Draft, DraftPart, FolderEntry, ListingPage, Locking,
    MEBIBYTE, ObjectBytes, ObjectRole, Setback, VersionedKey, unless_missing,
};
use super::flat::{self, KeySpace};
use super::http::{Complaint, HttpReply, HttpRequest};
use super::settings::LocationSettings;
use crate::Metadata;

/// Holds the stamp of the draft. A copy of the object has it too.
const STAMP_HEADER: &str = "x-amz-meta-pbackup";
const REMOVALS_MAX: usize = 1000;

pub struct S3Bucket {
    account: S3Account,
    settings: LocationSettings,
    /// Whether any answer has shown an object's lock.
    has_shown_lock: AtomicBool,
}

/// An answer, with what the store complains of in it.
type Exchange = Result<HttpReply, (HttpReply, Complaint, Setback)>;

impl S3Bucket {
    pub fn new(name: &str, settings: &LocationSettings) -> io::Result<Self> {
        let account = S3Account::new(name, settings)?;
        Ok(Self { account, settings: settings.clone(), has_shown_lock: false.into() })
    }

    /// For a caller that can do something about one complaint or another.
    async fn exchange(&self, request: HttpRequest) -> Attempted<Exchange> {
        let is_content = request.method == Method::GET && request.key.is_some();
        let (reply, used) = self.account.send(&request).await?;
        if reply
            .header("x-amz-object-lock-mode")
            .or(reply.header("x-amz-object-lock-legal-hold"))
            .is_some()
        {
            self.has_shown_lock.store(true, Ordering::Relaxed);
        }
        let Some(complaint) = reply.complaint(is_content) else { return Ok(Ok(reply)) };
        let setback = refusal::judge(&self.account, &used, &reply, &complaint).await;
        Ok(Err((reply, complaint, setback)))
    }

    async fn send(&self, request: HttpRequest) -> Attempted<HttpReply> {
        self.exchange(request).await?.map_err(|(_, _, setback)| setback)
    }

    /// The first request of a draft, which says how the object is to be kept.
    fn opening(&self, method: Method, draft: &Draft) -> HttpRequest {
        let request = HttpRequest::new(method, Some(&draft.key))
            .header(STAMP_HEADER, &draft.stamp)
            .headers(self.account.encryption.iter().chain(&self.account.customer_key).cloned());
        if draft.role != ObjectRole::Stored {
            return request;
        }
        let class = self.settings.storage_class.as_ref().map(|class| class.to_ascii_uppercase());
        request
            .headers(class.map(|class| ("x-amz-storage-class", class)))
            .headers(self.lock_headers())
    }

    async fn head(&self, id: &VersionedKey) -> Attempted<HttpReply> {
        let send = |request: HttpRequest| {
            let request = request.maybe_query("versionId", id.version.clone());
            self.send(request.headers(self.account.customer_key.clone()))
        };
        match send(HttpRequest::new(Method::HEAD, Some(&id.key))).await {
            // Only an answer with a body tells the store's 404 from a gateway's.
            Err(setback) if setback.is(ErrorKind::NotFound) => {
                send(HttpRequest::of_range(&id.key, &(0..1))).await?;
                Err(Setback::Passing("the store has denied an object that it has".into()))
            }
            reply => reply,
        }
    }

    async fn remove_batch(&self, targets: &[VersionedKey]) -> Attempted<()> {
        let request = HttpRequest::new(Method::POST, None).query("delete", "");
        let reply = match self.exchange(request.body(documents::deletion(targets))).await? {
            Ok(reply) => reply,
            // Some stores lack the call, or judge it by the rights on the whole bucket.
            Err((_, _, Setback::Final(_))) => return Err(ErrorKind::Unsupported.into()),
            Err((_, _, setback)) => return Err(setback),
        };
        let failures = reply.document::<Deletions>("DeleteResult")?.error;
        let mut setbacks = failures
            .iter()
            .map(|it| unless_missing(Err(refusal::of_code(StatusCode::OK, it, &[]))));
        setbacks.try_for_each(|result| result)
    }
}

#[async_trait]
impl KeySpace for S3Bucket {
    async fn page(
        &self,
        prefix: &str,
        from: Option<String>,
    ) -> Attempted<ListingPage<FolderEntry>> {
        let request = HttpRequest::new(Method::GET, None)
            .query("list-type", "2")
            .query("delimiter", "/")
            .query("prefix", prefix)
            .maybe_query("continuation-token", from);
        match self.send(request).await {
            Err(setback) if setback.is(ErrorKind::NotFound) => Err(refusal::no_bucket()),
            reply => reply?.document::<KeyListing>("ListBucketResult")?.into_page(),
        }
    }

    async fn get(&self, key: &str, range: &Range<u64>) -> Attempted<Option<ObjectBytes>> {
        let request = HttpRequest::of_range(key, range).headers(self.account.customer_key.clone());
        match self.exchange(request).await? {
            Ok(reply) => reply.excerpt(range).map(Some),
            Err((reply, ..)) if reply.status == StatusCode::RANGE_NOT_SATISFIABLE => Ok(None),
            Err((_, _, setback)) => Err(setback),
        }
    }
}

#[async_trait]
impl Backend for S3Bucket {
    fn traits(&self) -> BackendTraits {
        BackendTraits {
            parts_max: self.account.parts_max,
            part_bytes_min: 5 * MEBIBYTE,
            part_bytes_usual: 8 * MEBIBYTE,
            part_bytes_max: 32 * MEBIBYTE,
            removals_max: REMOVALS_MAX,
            silence_max: self.account.silence_max,
            advice: "\nhint: If the store is up, check AWS_ENDPOINT_URL and AWS_REGION, or endpoint and region in --storage.",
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
        refusal::receipt(&self.send(self.opening(Method::PUT, draft).body(bytes)).await?).map(drop)
    }

    async fn begin(&self, draft: &Draft) -> Attempted<String> {
        let reply = self.send(self.opening(Method::POST, draft).query("uploads", "")).await?;
        Ok(reply.document::<BegunUpload>("InitiateMultipartUploadResult")?.upload_id)
    }

    async fn put_part(&self, draft: &Draft, id: &str, part: &DraftPart) -> Attempted<String> {
        let request = HttpRequest::new(Method::PUT, Some(&draft.key))
            .query("partNumber", (part.index + 1).to_string())
            .query("uploadId", id)
            .headers(self.account.customer_key.clone());
        refusal::receipt(&self.send(request.body(part.bytes.clone())).await?)
    }

    async fn complete(
        &self,
        draft: &Draft,
        id: &str,
        receipts: &[String],
        _: u64,
    ) -> Attempted<()> {
        let request = HttpRequest::new(Method::POST, Some(&draft.key)).query("uploadId", id);
        let request = request.headers(self.account.customer_key.clone());
        let refusal = match self.send(request.body(documents::completion(receipts))).await {
            Ok(reply) => {
                return reply
                    .document::<serde::de::IgnoredAny>("CompleteMultipartUploadResult")
                    .map(drop);
            }
            Err(passing @ Setback::Passing(_)) => return Err(passing),
            Err(refusal) => refusal,
        };
        // If only the answer to an earlier attempt was lost, the upload is gone and the object is ours.
        match self.head(&VersionedKey { key: draft.key.clone(), version: None }).await {
            Ok(found) if found.header(STAMP_HEADER) == Some(&draft.stamp) => Ok(()),
            Err(passing @ Setback::Passing(_)) => Err(passing),
            _ => Err(refusal),
        }
    }

    async fn abort(&self, draft: &Draft, id: &str) -> Attempted<()> {
        self.send(HttpRequest::new(Method::DELETE, Some(&draft.key)).query("uploadId", id))
            .await
            .map(drop)
    }

    async fn remove(&self, targets: &[VersionedKey]) -> Attempted<()> {
        let [VersionedKey { key, version }] = targets else {
            return self.remove_batch(targets).await;
        };
        let request =
            HttpRequest::new(Method::DELETE, Some(key)).maybe_query("versionId", version.clone());
        unless_missing(self.send(request).await.map(drop))
    }

    fn locking(&self) -> Option<&dyn Locking> {
        Some(self)
    }
}

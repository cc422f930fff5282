//! The requests of Object Lock.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use http::Method;
use jiff::Timestamp;

use super::documents::{self, LockConfiguration, VersionListing};
use super::{S3Bucket, STAMP_HEADER};
use crate::remote::backend::{
    Attempted, ListingPage, Locking, ObjectVersion, Protection, Setback, VersionedKey,
};
use crate::remote::http::HttpRequest;
use crate::remote::settings::LockMode;

const MODE_HEADER: &str = "x-amz-object-lock-mode";
const UNTIL_HEADER: &str = "x-amz-object-lock-retain-until-date";

impl S3Bucket {
    fn mode(&self) -> &'static str {
        match self.settings.lock_mode.unwrap_or_default() {
            LockMode::Compliance => "COMPLIANCE",
            LockMode::Governance => "GOVERNANCE",
        }
    }

    pub(super) fn lock_headers(&self) -> Vec<(&'static str, String)> {
        let headers =
            |until| vec![(MODE_HEADER, self.mode().into()), (UNTIL_HEADER, format!("{until:.0}"))];
        self.wanted_until().map(headers).unwrap_or_default()
    }
}

#[async_trait]
impl Locking for S3Bucket {
    fn wanted_until(&self) -> Option<Timestamp> {
        // The next whole second, since no fraction is sent.
        let seconds = i64::try_from(self.settings.lock_for?.as_secs()).unwrap_or(i64::MAX);
        let until = Timestamp::now().as_second().saturating_add(seconds).saturating_add(1);
        Some(Timestamp::from_second(until).unwrap_or(Timestamp::MAX))
    }

    fn has_shown_lock(&self) -> bool {
        self.has_shown_lock.load(Ordering::Relaxed)
    }

    async fn is_enabled(&self) -> Attempted<bool> {
        if self.settings.lock_for.is_some() || self.has_shown_lock() {
            return Ok(true);
        }
        match self.send(HttpRequest::new(Method::GET, None).query("object-lock", "")).await {
            // A store that does not know the question may answer with a listing.
            Ok(reply) => Ok(reply
                .document::<LockConfiguration>("ObjectLockConfiguration")
                .is_ok_and(|it| it.object_lock_enabled.is_some_and(|it| it == "Enabled"))),
            // It has none, or our keys may not know. A plain delete then destroys no locked version.
            Err(Setback::Final(_)) => Ok(false),
            Err(passing) => Err(passing),
        }
    }

    async fn versions(
        &self,
        prefix: &str,
        from: Option<VersionedKey>,
    ) -> Attempted<ListingPage<ObjectVersion, VersionedKey>> {
        let (key, version) = from.map(|from| (from.key, from.version)).unzip();
        let request = HttpRequest::new(Method::GET, None)
            .query("versions", "")
            .query("prefix", prefix)
            .maybe_query("key-marker", key)
            .maybe_query("version-id-marker", version.flatten());
        match self.send(request).await {
            Err(setback) if setback.is(ErrorKind::PermissionDenied) => Err(Setback::refused(
                ErrorKind::PermissionDenied,
                "the bucket has Object Lock, and the store refuses to list versions\nhint: Allow s3:ListBucketVersions.",
            )),
            reply => reply?.document::<VersionListing>("ListVersionsResult")?.into_page(),
        }
    }

    async fn protection(&self, id: &VersionedKey) -> Attempted<Protection> {
        let reply = self.head(id).await?;
        let now = reply.header("date").and_then(|date| jiff::fmt::rfc2822::parse(date).ok());
        let now = now.map_or_else(Timestamp::now, |now| now.timestamp());
        let unreadable = |_| Setback::other("the store gives a retention time that cannot be read");
        let until = reply
            .header(UNTIL_HEADER)
            .map(str::parse::<Timestamp>)
            .transpose()
            .map_err(unreadable)?;
        Ok(Protection {
            retention: until
                .filter(|until| *until >= now)
                .zip(reply.header(MODE_HEADER).map(Into::into)),
            was_retained: until.is_some(),
            is_held: reply.header("x-amz-object-lock-legal-hold") == Some("ON"),
            is_ours: reply.header(STAMP_HEADER).is_some(),
        })
    }

    async fn retain(&self, key: &str, until: Timestamp, mode: Option<&str>) -> Attempted<()> {
        let request = HttpRequest::new(Method::PUT, Some(key)).query("retention", "");
        self.send(request.body(documents::retention(mode.unwrap_or(self.mode()), until)))
            .await
            .map(drop)
    }
}

//! Which of S3's errors may pass, and how the others are put into words.

use std::io::ErrorKind;

use http::StatusCode;
use nix::errno::Errno;

use super::account::{KeySource, S3Account, Signature};
use crate::remote::backend::{Attempted, Setback};
use crate::remote::http::{Complaint, HttpReply};

/// Whatever status they come with.
const PASSING: [&str; 10] = [
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
];
const MISPLACED: [&str; 2] = ["AuthorizationHeaderMalformed", "IllegalLocationConstraintException"];
const EXPIRED: [&str; 3] = ["ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"];
const OF_KEYS: [&str; 4] =
    ["InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"];

pub async fn judge(
    account: &S3Account,
    used: &Signature,
    reply: &HttpReply,
    complaint: &Complaint,
) -> Setback {
    let (status, code) = (reply.status, complaint.code.as_str());
    let region = reply.header("x-amz-bucket-region").or(complaint.region.as_deref());
    let is_misplaced = status.is_redirection() || MISPLACED.contains(&code);
    if let Some(region) = region.filter(|region| is_misplaced && *region != used.region) {
        let text = format!(
            "the bucket is in the region {region:?}, not in {:?}\nhint: Set AWS_REGION, or region in --storage.",
            used.region
        );
        return if account.follow(region) { Setback::Passing(text) } else { Setback::other(text) };
    }
    let is_expired = EXPIRED.contains(&code);
    // An answer to HEAD has no code.
    let is_nameless = code.is_empty() && [400, 401, 403].contains(&status.as_u16());
    let name = complaint.name(status);
    if (is_expired || is_nameless || OF_KEYS.contains(&code))
        && account.has_other_keys(&used.keys).await
    {
        return Setback::Passing(format!(
            "the store refuses the credentials ({name})\nhint: {}",
            account.source.advice()
        ));
    }
    let keys = &used.keys;
    match &account.source {
        KeySource::Variables if is_expired => Setback::other(
            "the session token has expired\ndetail: A running program cannot read its environment again.\
             \nhint: Set AWS_PROFILE to a profile whose credentials are renewed.",
        ),
        source if is_expired => {
            Setback::Passing(format!("the session token has expired\nhint: {}", source.advice()))
        }
        source if OF_KEYS.contains(&code) => Setback::other(format!(
            "the store refuses the credentials ({name})\nhint: {}",
            source.advice()
        )),
        _ => {
            let secrets =
                [&*keys.secret_access_key, keys.session_token.as_deref().unwrap_or_default()];
            match reply.is_passing(complaint) {
                true => Setback::Passing(complaint.in_words(status, &secrets)),
                false => of_code(status, complaint, &secrets),
            }
        }
    }
}

/// Also for one key of a batch, which has no status of its own.
pub fn of_code(status: StatusCode, complaint: &Complaint, secrets: &[&str]) -> Setback {
    let (said, code) = (complaint.in_words(status, secrets), complaint.code.as_str());
    let message = complaint.message.to_ascii_lowercase();
    match (status.as_u16(), code) {
        _ if PASSING.contains(&code) => Setback::Passing(said),
        (_, "NoSuchBucket") => no_bucket(),
        (_, "NoSuchKey" | "NoSuchVersion") | (404, "") => Errno::ENOENT.into(),
        (_, "NoSuchUpload") => Setback::other(
            "the store has dropped the upload\nhint: See whether a lifecycle rule or another program aborts uploads too soon.",
        ),
        (_, "RequestTimeTooSkewed") => {
            Setback::other("the store refuses this host's time\nhint: Set the clock of this host.")
        }
        (_, "InvalidObjectState") => Setback::other(
            "it is in cold storage\nhint: Have the store bring it back, as with `aws s3api restore-object`.",
        ),
        (_, "InvalidStorageClass") => Setback::other(
            "the store has no such storage class\nhint: Check storage-class in --storage.",
        ),
        _ if message.contains("missing")
            && message.replace(' ', "").contains("objectlockconfiguration") =>
        {
            Setback::other(
                "the bucket does not have Object Lock\nhint: Turn it on for the bucket, or leave lock-for out of --storage.",
            )
        }
        _ if message.contains("worm protected")
            || message.contains("protected by object lock")
            || code == "ObjectLocked" =>
        {
            Setback::refused(ErrorKind::PermissionDenied, "it is locked by Object Lock")
        }
        (507, _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded") => Setback::refused(
            ErrorKind::StorageFull,
            format!("{said}\nhint: Free some space there."),
        ),
        (401 | 403, _) | (_, "AccessDenied") => Setback::refused(
            ErrorKind::PermissionDenied,
            format!(
                "the store refuses ({})\nhint: Check the policy of the credentials, and that of the bucket.",
                complaint.name(status)
            ),
        ),
        _ if status.is_redirection() || MISPLACED.contains(&code) => Setback::other(format!(
            "{said}\nhint: Check AWS_REGION and AWS_ENDPOINT_URL, or region and endpoint in --storage."
        )),
        (400, _) => Setback::refused(ErrorKind::InvalidInput, said),
        _ => Setback::other(said),
    }
}

pub fn no_bucket() -> Setback {
    Setback::other(
        "there is no such bucket\nhint: Create it, or check AWS_ENDPOINT_URL, or endpoint in --storage.",
    )
}

/// Whatever has answered 200 without a tag has not stored anything.
pub fn receipt(reply: &HttpReply) -> Attempted<String> {
    let none = || Setback::Passing("the store's answer has no ETag".into());
    reply.header("etag").map(Into::into).ok_or_else(none)
}

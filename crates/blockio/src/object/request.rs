//! Repeating a request, and putting its failure into words.

use std::io;
use std::time::Duration;

use nix::errno::Errno;
use object_store::BackoffConfig;
use tokio::time::sleep;

/// With the pauses below, a store that keeps failing is given up after about half a minute.
pub const RETRIES: usize = 10;
pub const PAUSES: BackoffConfig = BackoffConfig {
    init_backoff: Duration::from_millis(100),
    max_backoff: Duration::from_secs(5),
    base: 2.5,
};

/// The library repeats a request until its answer begins. An answer that then breaks off is ours.
pub async fn patiently<T, F: Future<Output = object_store::Result<T>>>(
    request: impl Fn() -> F,
) -> io::Result<T> {
    let mut retries = 0;
    loop {
        match request().await {
            Err(error) if retries < RETRIES && is_broken_answer(&error) => retries += 1,
            result => return result.map_err(describe),
        }
        sleep(PAUSES.init_backoff * retries as u32).await;
    }
}

fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source())
}

/// A failure of the connection that the library's own retries did not see.
fn is_broken_answer(error: &object_store::Error) -> bool {
    causes(error).any(|cause| cause.is::<object_store::client::HttpError>())
        // Its error for a request that it has repeated is a private type.
        && !causes(error).any(|cause| cause.to_string().starts_with("Error performing"))
}

pub fn describe(error: object_store::Error) -> io::Error {
    let mut text = error.to_string();
    for cause in causes(&error).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    // A refusal quotes the request that was signed, with any session token.
    let code = text
        .split_once("<Code>")
        .and_then(|(_, rest)| Some(rest.split_once("</Code>")?.0.to_owned()));
    let said = text
        .split('<')
        .next()
        .unwrap_or_default()
        .trim_start_matches("Generic S3 error: ")
        .trim_end_matches([':', ' ', '\n']);
    match (error, code.as_deref()) {
        (_, Some("NoSuchBucket")) => {
            io::Error::other("there is no such bucket\nhint: Create it, or check AWS_ENDPOINT_URL.")
        }
        (object_store::Error::NotFound { .. }, None | Some("NoSuchKey")) => Errno::ENOENT.into(),
        (_, code) if said.contains("403 Forbidden") || said.contains("401 Unauthorized") => {
            io::Error::new(
                io::ErrorKind::PermissionDenied,
                format!(
                    "the store refuses ({})\
                     \nhint: Check the AWS_* variables and the bucket's policy.",
                    code.unwrap_or("403")
                ),
            )
        }
        (_, Some(code)) => io::Error::other(format!("{said}: {code}")),
        (_, None) => io::Error::other(said),
    }
}

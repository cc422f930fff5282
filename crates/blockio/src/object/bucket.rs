//! The client for one bucket: its settings, its retries and its errors.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path as Key;
use object_store::{ClientConfigKey, ListResult, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::time::sleep;

use super::fetch::Fetch;
use super::renewals::Renewals;
use super::request::{PAUSES, RETRIES, describe, patiently};
use crate::{Stop, Stopped, limits, threads};

pub const REQUESTS_AT_ONCE: usize = 16;
/// A store that is down must not hold up the other members of a repository.
const FIRST_ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// What a request gets once the command is stopping, so that it can still clean up.
const GRACE: Duration = Duration::from_secs(5);
const PARTS_MAX: u64 = 10_000;
const OPT_IN: &str = "PBACKUP_S3_INSTANCE_CREDENTIALS";
const RUNTIME_THREADS_MAX: usize = 8;

/// Requests move while the threads that made them do other work.
static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// It is there once a [`Bucket`] is.
pub fn runtime() -> &'static Runtime {
    RUNTIME.get().expect("a bucket has started it")
}

fn start_runtime() -> crate::Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = STARTING.lock();
    if RUNTIME.get().is_none() {
        let runtime =
            threads::runtime(limits::cores().min(RUNTIME_THREADS_MAX), threads::Lookups::Some)?;
        RUNTIME.get_or_init(|| runtime);
    }
    Ok(())
}

pub struct Bucket {
    pub store: Arc<AmazonS3>,
    pub prefetched: Mutex<VecDeque<Arc<Fetch>>>,
    pub renewals: Renewals,
    /// Of one object.
    pub parts_max: u64,
    has_answered: AtomicBool,
    /// Set for good when a wait was given up, so that no other is begun.
    is_silent: AtomicBool,
    stop: Stop,
}

impl Bucket {
    pub fn new(name: &str, stop: Stop) -> io::Result<Self> {
        start_runtime().map_err(|error| io::Error::new(error.kind(), error))?;
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name);
        let has = |setting| builder.get_config_value(&setting).filter(|value| !value.is_empty());
        // Without keys, the library would ask the addresses at which clouds hand them out.
        if has(Setting::AccessKeyId).zip(has(Setting::SecretAccessKey)).is_none()
            && std::env::var(OPT_IN).as_deref() != Ok("1")
        {
            return Err(io::Error::other(format!(
                "there are no credentials\
                 \nhint: Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. To use the credentials \
                 of this instance or container, set {OPT_IN}=1."
            )));
        }
        let endpoint = has(Setting::S3Endpoint).or(has(Setting::Endpoint));
        let is_plain = endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"));
        // The library's 30 s is too short for a part that shares a slow link with others.
        let timeout = std::env::var("AWS_TIMEOUT").unwrap_or("5min".into());
        builder = builder.with_config(Setting::Client(ClientConfigKey::Timeout), timeout);
        if is_plain {
            builder = builder.with_allow_http(true);
        }
        let retry = RetryConfig {
            backoff: PAUSES,
            max_retries: RETRIES,
            retry_timeout: Duration::from_secs(900),
        };
        let store =
            builder.with_retry(retry).with_disable_bulk_delete(true).build().map_err(describe)?;
        Ok(Self {
            store: Arc::new(store),
            prefetched: Mutex::default(),
            renewals: Renewals::default(),
            parts_max: parts_max()?,
            has_answered: false.into(),
            is_silent: false.into(),
            stop,
        })
    }

    /// Waits for a request that may be made twice.
    pub fn ask<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        request: impl Fn() -> F,
    ) -> io::Result<T> {
        let silent = || {
            io::Error::new(
                io::ErrorKind::TimedOut,
                "the store does not answer\nhint: Check AWS_ENDPOINT_URL and AWS_REGION.",
            )
        };
        if self.is_silent.load(Ordering::SeqCst) {
            return Err(silent());
        }
        let never_answered = async {
            sleep(FIRST_ANSWER_WITHIN).await;
            if self.has_answered.load(Ordering::SeqCst) {
                std::future::pending().await
            }
        };
        let answer = runtime().block_on(async {
            tokio::select! {
                answer = patiently(request) => Some(answer),
                () = never_answered => None,
                () = self.stopped(GRACE) => None,
            }
        });
        if answer.is_some() { &self.has_answered } else { &self.is_silent }
            .store(true, Ordering::SeqCst);
        answer.unwrap_or_else(|| Err(silent()))
    }

    /// Waits for data that is on its way, unless the command stops.
    pub fn wait<T>(&self, transfer: impl Future<Output = T>) -> io::Result<T> {
        runtime().block_on(async {
            tokio::select! {
                biased;
                result = transfer => Ok(result),
                () = self.stopped(Duration::ZERO) => Err(io::Error::other(Stopped)),
            }
        })
    }

    async fn stopped(&self, grace: Duration) {
        while self.stop.check().is_ok() {
            sleep(Duration::from_millis(100)).await;
        }
        sleep(grace).await;
    }

    pub fn list(&self, prefix: &Key) -> io::Result<ListResult> {
        self.ask(|| self.store.list_with_delimiter(Some(prefix)))
    }

    /// Call it before each change that a lease may have been taken for.
    pub fn require_leases(&self) -> io::Result<()> {
        let lapsed = || {
            io::Error::other(
                "our lock on it could not be renewed\ndetail: Another command may be using it.",
            )
        };
        self.renewals.are_current(SystemTime::now()).then_some(()).ok_or_else(lapsed)
    }
}

/// A few stores allow fewer than Amazon's.
fn parts_max() -> io::Result<u64> {
    let Some(text) = std::env::var_os("PBACKUP_S3_PARTS_MAX") else { return Ok(PARTS_MAX) };
    let parts = text.to_string_lossy().trim().parse().ok().filter(|parts| *parts >= 2);
    let wrong = || {
        io::Error::other(format!(
            "PBACKUP_S3_PARTS_MAX is {text:?}\nhint: Give a whole number, 2 or more."
        ))
    };
    parts.map(|parts: u64| parts.min(PARTS_MAX)).ok_or_else(wrong)
}

//! Credentials that are read again before they expire, and what the signing library needs of us.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqsign_core::time::Timestamp;
use reqsign_core::{CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, StaticEnv};
use reqsign_crypto_rustcrypto::RustCryptoProvider;
use tokio::sync::Mutex;

use super::backend::{Attempted, Setback};
use super::http::HttpClient;
use super::settings::Variables;

/// A file does not say when its token expires.
const READ_EVERY: Duration = Duration::from_secs(60);
const READ_AT_MOST_EVERY: Duration = Duration::from_secs(1);
const ANSWER_BYTES_MAX: u64 = 1 << 20;

/// What a source gives: credentials, and when they expire.
pub type Issued<C> = (C, Option<Timestamp>);

pub struct Renewing<C>(Mutex<Option<KeptCredentials<C>>>);

struct KeptCredentials<C> {
    value: Arc<C>,
    read: SystemTime,
    due: SystemTime,
    expires: Option<SystemTime>,
}

impl<C> Renewing<C> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// They are read again after half of the time that they had left. While they last, a failure
    /// of that does no harm.
    pub async fn get(&self, read: impl Future<Output = Attempted<Issued<C>>>) -> Attempted<Arc<C>> {
        let (mut kept, now) = (self.0.lock().await, SystemTime::now());
        if let Some(kept) = kept.as_ref().filter(|kept| (kept.read..kept.due).contains(&now)) {
            return Ok(Arc::clone(&kept.value));
        }
        let (value, expires) = match (read.await, kept.as_ref()) {
            (Ok((value, expires)), _) => (Arc::new(value), expires.map(Timestamp::as_system_time)),
            (Err(_), Some(old)) if old.expires.is_none_or(|expires| now < expires) => {
                (Arc::clone(&old.value), old.expires)
            }
            // What has given credentials before may do so again.
            (Err(Setback::Final(error)), Some(_)) => {
                return Err(Setback::Passing(error.to_string()));
            }
            (Err(setback), _) => return Err(setback),
        };
        let left = expires.map(|expires| expires.duration_since(now).unwrap_or_default());
        let due = now + left.map_or(READ_EVERY, |left| left / 2).max(READ_AT_MOST_EVERY);
        *kept = Some(KeptCredentials { value: Arc::clone(&value), read: now, due, expires });
        Ok(value)
    }

    /// The store has refused `used`, so the next request reads them again.
    pub async fn doubt(&self, used: &Arc<C>) {
        if let Some(kept) = self.0.lock().await.as_mut().filter(|it| Arc::ptr_eq(&it.value, used)) {
            kept.due = kept.read;
        }
    }
}

/// A failure of the library to get credentials.
pub fn not_issued(error: &Error, hint: &str) -> Setback {
    let text = format!("could not get credentials: {error}\nhint: {hint}");
    if error.is_retryable() { Setback::Passing(text) } else { Setback::other(text) }
}

/// The library sees only `variables`, and reaches this host only through us.
pub fn context(variables: &Variables, ca_bundle: Option<PathBuf>) -> Context {
    Context::new()
        .with_env(StaticEnv { home_dir: std::env::home_dir(), envs: variables.0.clone() })
        .with_crypto(RustCryptoProvider::new())
        .with_file_read(ThisHost)
        .with_command_execute(ThisHost)
        .with_http_send(TokenService { ca_bundle, client: OnceLock::new() })
}

#[derive(Debug)]
struct ThisHost;

impl FileRead for ThisHost {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        std::fs::read(path)
            .map_err(|error| Error::config_invalid(format!("could not read {path:?}: {error}")))
    }
}

impl CommandExecute for ThisHost {
    async fn command_execute(
        &self,
        program: &str,
        words: &[&str],
    ) -> reqsign_core::Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let output = command.args(words).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| {
            Error::config_invalid(format!("could not run {program:?}: {error}"))
        })?;
        // What it has complained of may hold a secret.
        Ok(CommandOutput {
            status: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr: Vec::new(),
        })
    }
}

/// Most commands never need its client.
#[derive(Debug)]
struct TokenService {
    ca_bundle: Option<PathBuf>,
    client: OnceLock<Result<HttpClient, String>>,
}

impl HttpSend for TokenService {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> reqsign_core::Result<http::Response<Bytes>> {
        let make = || HttpClient::new(true, self.ca_bundle.as_deref()).map_err(|it| it.to_string());
        let client = self.client.get_or_init(make).as_ref().map_err(Error::config_invalid)?;
        let (head, body) = request.into_parts();
        let reply =
            client.exchange(head, body, ANSWER_BYTES_MAX).await.map_err(
                |setback| match setback {
                    Setback::Passing(why) => Error::unexpected(why).set_retryable(true),
                    Setback::Final(error) => Error::unexpected(error.to_string()),
                },
            )?;
        if reply.status.is_server_error() || reply.status == http::StatusCode::TOO_MANY_REQUESTS {
            return Err(Error::unexpected(format!(
                "the token service answers {}",
                reply.status.as_u16()
            ))
            .set_retryable(true));
        }
        let mut response = http::Response::new(reply.body);
        (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
        Ok(response)
    }
}

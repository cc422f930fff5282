//! Requests over HTTP, and what S3's and Azure's answers have in common.

use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, header};
use md5::{Digest, Md5};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use quick_xml::events::Event;
use reqsign_core::hash::base64_encode;
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::backend::{Attempted, ObjectBytes, Pulse, Setback};
use super::tls;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_KEYS: &AsciiSet = &ESCAPED.remove(b'/');
/// The pulse beats for each such stretch that the connection takes.
const STRETCH_BYTES: usize = 64 << 10;
/// Of an answer other than an object's content.
const DOCUMENT_BYTES_MAX: u64 = 64 << 20;
/// S3 closes a connection that is idle for 20 seconds.
const IDLE_MAX: Duration = Duration::from_secs(15);
const CONNECTED_WITHIN: Duration = Duration::from_secs(10);
const MESSAGE_CHARACTERS_MAX: usize = 200;

/// Without a scheme it means HTTPS. `setting` is where it came from.
pub fn endpoint(text: &str, setting: &str) -> io::Result<Url> {
    let url = if text.contains("://") {
        Url::parse(text)
    } else {
        Url::parse(&format!("https://{text}"))
    };
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && (url.password(), url.query(), url.fragment()) == (None, None, None)
    };
    // It is not quoted, since it may hold a password.
    url.ok().filter(is_plain).ok_or_else(|| {
        io::Error::other(format!(
            "the endpoint is not valid\nhint: In {setting}, give https://HOST[:PORT], without a user or a query."
        ))
    })
}

pub struct HttpRequest {
    pub method: Method,
    /// Follows the endpoint's path. Without one, the request is for the bucket or the container.
    pub key: Option<String>,
    pub query: Vec<(&'static str, String)>,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
    answer_bytes_max: u64,
}

impl HttpRequest {
    pub fn new(method: Method, key: Option<&str>) -> Self {
        let (key, (query, headers, body)) = (key.map(Into::into), Default::default());
        Self { method, key, query, headers, body, answer_bytes_max: DOCUMENT_BYTES_MAX }
    }

    pub fn of_range(key: &str, range: &Range<u64>) -> Self {
        let answer_bytes_max = (range.end - range.start).max(DOCUMENT_BYTES_MAX);
        let request = Self { answer_bytes_max, ..Self::new(Method::GET, Some(key)) };
        request.header("range", format!("bytes={}-{}", range.start, range.end - 1))
    }

    pub fn query(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.query.push((name, value.into()));
        self
    }

    pub fn maybe_query(mut self, name: &'static str, value: Option<String>) -> Self {
        self.query.extend(value.map(|value| (name, value)));
        self
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn headers(mut self, more: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        self.headers.extend(more);
        self
    }

    /// With the checksum that every store knows, and that Object Lock demands.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        let checksum = md5_in_base64(&body);
        Self { body, ..self }.header("content-md5", checksum)
    }

    /// What there is to sign. `root` is the URL of the bucket or the container.
    pub fn head(&self, root: &str) -> Attempted<Parts> {
        let key =
            self.key.as_ref().map(|key| format!("/{}", utf8_percent_encode(key, ESCAPED_IN_KEYS)));
        let pairs = self
            .query
            .iter()
            .map(|(name, it)| format!("{name}={}", utf8_percent_encode(it, ESCAPED)));
        let (query, mark) =
            (Vec::from_iter(pairs).join("&"), if self.query.is_empty() { "" } else { "?" });
        let mut head = http::Request::builder()
            .method(self.method.clone())
            .uri(format!("{root}{}{mark}{query}", key.unwrap_or_default()));
        if [Method::PUT, Method::POST].contains(&self.method) {
            head = head.header(header::CONTENT_LENGTH, self.body.len());
        }
        let head = self.headers.iter().fold(head, |head, (name, value)| head.header(*name, value));
        let invalid =
            |error| Setback::other(format!("could not make a request of its settings: {error}"));
        Ok(head.body(()).map_err(invalid)?.into_parts().0)
    }
}

pub fn md5_in_base64(bytes: &[u8]) -> String {
    base64_encode(&Md5::digest(bytes))
}

#[derive(Clone, Debug)]
pub struct HttpClient(reqwest::Client);

impl HttpClient {
    /// Unless it is secure, it is only for `http://`.
    pub fn new(is_secure: bool, ca_bundle: Option<&Path>) -> io::Result<Self> {
        let tls = if is_secure { tls::trusting(ca_bundle)? } else { tls::trusting_none()? };
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .user_agent(concat!("pbackup/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .pool_idle_timeout(IDLE_MAX)
            .connect_timeout(CONNECTED_WITHIN);
        builder.build().map(Self).map_err(io::Error::other)
    }

    /// `head` is that of `request`, signed.
    pub async fn send(&self, head: Parts, request: &HttpRequest) -> Attempted<HttpReply> {
        self.exchange(head, request.body.clone(), request.answer_bytes_max).await
    }

    pub async fn exchange(&self, head: Parts, body: Bytes, bytes_max: u64) -> Attempted<HttpReply> {
        let (pulse, host) = (Pulse::current(), head.uri.authority().map(ToString::to_string));
        let broken = |error| broken(error, host.as_deref().unwrap_or_default());
        let (is_head, sending) = (head.method == Method::HEAD, pulse.clone());
        let body = match body.len() {
            ..=STRETCH_BYTES => body.into(),
            length => reqwest::Body::wrap_stream(futures_util::stream::iter(
                (0..length).step_by(STRETCH_BYTES).map(move |at| {
                    sending.beat();
                    Ok::<_, Infallible>(body.slice(at..length.min(at + STRETCH_BYTES)))
                }),
            )),
        };
        let request = http::Request::from_parts(head, body).try_into().map_err(broken)?;
        let mut answer = self.0.execute(request).await.map_err(broken)?;
        let announced = answer.content_length().filter(|_| !is_head).unwrap_or(0);
        let mut body =
            Vec::with_capacity(announced.min(bytes_max).min(DOCUMENT_BYTES_MAX) as usize);
        while let Some(stretch) = answer.chunk().await.map_err(broken)? {
            pulse.beat();
            body.extend_from_slice(&stretch);
            if announced.max(body.len() as u64) > bytes_max {
                return Err(Setback::other("the store sends more than was asked for"));
            }
        }
        Ok(HttpReply {
            status: answer.status(),
            headers: answer.headers().clone(),
            body: body.into(),
            is_to_head: is_head,
        })
    }
}

/// The URL is left out, since it may hold a signature.
fn broken(error: reqwest::Error, host: &str) -> Setback {
    let (is_ours, error) = (error.is_builder(), error.without_url());
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let cause = cause.split(" (os error").next().unwrap_or_default();
    match cause.contains("peer certificate") {
        true => Setback::other(format!(
            "the certificate of {host} is not trusted: {cause}\
             \nhint: For a private authority, name its certificate in AWS_CA_BUNDLE or SSL_CERT_FILE."
        )),
        false if is_ours => Setback::other(format!("could not make a request to {host}: {cause}")),
        false => Setback::Passing(format!("the connection to {host} has failed: {cause}")),
    }
}

pub struct HttpReply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    is_to_head: bool,
}

/// What a store says when it fails a request. The rest of its answer may quote secrets.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Complaint {
    pub code: String,
    pub message: String,
    pub region: Option<String>,
    pub key: String,
}

impl Complaint {
    /// For a failure that we have no words of our own for.
    pub fn in_words(&self, status: StatusCode, secrets: &[&str]) -> String {
        let mut said =
            format!("{}: {}", self.code, self.message.lines().next().unwrap_or_default());
        for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
            said = said.replace(secret, "***");
        }
        let said = said.chars().filter(|it| !it.is_control()).take(MESSAGE_CHARACTERS_MAX);
        let said = format!("the store answers {} {}", status.as_u16(), String::from_iter(said));
        said.trim_end_matches([' ', ':', '.']).into()
    }

    /// Its code, as far as that looks like one.
    pub fn name(&self, status: StatusCode) -> String {
        let is_code =
            (1..64).contains(&self.code.len()) && self.code.chars().all(char::is_alphanumeric);
        if is_code { self.code.clone() } else { status.as_u16().to_string() }
    }
}

impl HttpReply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Whether the request may succeed later, on any store. A gateway in front of a store that is
    /// away may answer 404, which must not pass for "missing". It gives no code, as a store does.
    pub fn is_passing(&self, complaint: &Complaint) -> bool {
        let is_gateway =
            self.status == StatusCode::NOT_FOUND && complaint.code.is_empty() && !self.is_to_head;
        is_gateway || matches!(self.status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..=530)
    }

    /// The name of the outermost element, if the body is XML.
    fn root(&self) -> Option<Vec<u8>> {
        let mut reader = quick_xml::Reader::from_reader(&self.body[..]);
        loop {
            match reader.read_event().ok()? {
                Event::Start(tag) | Event::Empty(tag) => {
                    return Some(tag.local_name().as_ref().into());
                }
                Event::Eof => return None,
                _ => {}
            }
        }
    }

    /// A store can fail a request after it has sent the status 200. Only an object may hold anything.
    pub fn complaint(&self, is_content: bool) -> Option<Complaint> {
        let is_error = !self.status.is_success()
            || !is_content && self.root().is_some_and(|it| it == b"Error");
        is_error.then(|| quick_xml::de::from_reader(&self.body[..]).unwrap_or_default())
    }

    /// The body, which has to be a whole document of the kind `root`.
    pub fn document<T: DeserializeOwned>(&self, root: &str) -> Attempted<T> {
        let is_right = self.root().is_some_and(|found| found == root.as_bytes());
        let parsed = is_right.then(|| quick_xml::de::from_reader(&self.body[..]).ok());
        parsed.flatten().ok_or_else(|| Setback::Passing(format!("the store's answer is no {root}")))
    }

    /// The answer to [`HttpRequest::of_range`].
    pub fn excerpt(self, range: &Range<u64>) -> Attempted<ObjectBytes> {
        let place = |text: &str| {
            let (span, size) = text.strip_prefix("bytes ")?.split_once('/')?;
            Some((span.split_once('-')?.0.parse().ok()?, size.parse().ok()?))
        };
        let place: Option<(u64, u64)> = match self.status {
            StatusCode::PARTIAL_CONTENT => self.header("content-range").and_then(place),
            // Without a tag it is no object, but perhaps a gateway's page.
            _ => self.header("etag").map(|_| (0, self.body.len() as u64)),
        };
        let bytes = place.and_then(|(start, size)| {
            let within = |offset: u64| offset.min(size).checked_sub(start).map(|it| it as usize);
            let (from, to) = within(range.start).zip(within(range.end))?;
            (to <= self.body.len()).then(|| (self.body.slice(from..to), size))
        });
        let wrong =
            || Setback::Passing("the store has sent something other than was asked for".into());
        let (bytes, object_bytes) = bytes.ok_or_else(wrong)?;
        Ok(ObjectBytes { bytes, object_bytes, tag: self.header("etag").map(bare_tag) })
    }
}

/// A header has it in quotes, and a listing may not.
pub fn bare_tag(tag: &str) -> String {
    tag.trim_matches('"').into()
}

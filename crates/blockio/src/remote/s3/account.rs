//! Where a bucket is, and whose keys sign the requests to it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use parking_lot::Mutex;
use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider,
    ProcessCredentialProvider, Profile, RequestSigner, SharedConfig,
};
use reqsign_core::hash::base64_decode;
use reqsign_core::{Context, ProvideCredential, SignRequest};
use reqwest::Url;

use super::profile_files::ProfileFiles;
use crate::remote::backend::{Attempted, Setback};
use crate::remote::credentials::{self, Issued, Renewing, not_issued};
use crate::remote::http::{self, HttpClient, HttpReply, HttpRequest, md5_in_base64};
use crate::remote::runtime::runtime;
use crate::remote::settings::{LocationSettings, Variables};

const OPT_IN: &str = "PBACKUP_S3_INSTANCE_CREDENTIALS";
const KEY_VARIABLES: [&str; 3] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
const PARTS_MAX: u64 = 10_000;

type Headers = Vec<(&'static str, String)>;

pub struct S3Account {
    bucket: String,
    /// Without one, it is Amazon's for the region.
    endpoint: Option<Url>,
    is_bucket_in_host: bool,
    region: Mutex<String>,
    /// Otherwise it is a default, which the store may correct.
    is_region_named: bool,
    client: HttpClient,
    context: Context,
    keys: Renewing<Credential>,
    pub source: KeySource,
    pays: bool,
    /// For a request that makes an object.
    pub encryption: Headers,
    /// For each request with an object's content.
    pub customer_key: Headers,
    pub parts_max: u64,
    pub silence_max: Option<Duration>,
}

/// Where the credentials come from.
pub enum KeySource {
    Variables,
    Profile { name: String, may_ask_instance: bool },
}

/// What a request was signed with.
pub struct Signature {
    pub keys: Arc<Credential>,
    pub region: String,
}

impl S3Account {
    pub fn new(bucket: &str, settings: &LocationSettings) -> io::Result<Self> {
        let variables = variables_for(settings);
        let files = ProfileFiles::new(&variables);
        let unconfigured = credentials::context(&variables, None).with_file_read(files.clone());
        let profile = runtime().block_on(SharedConfig::new().load(&unconfigured));
        let has_keys = KEY_VARIABLES[..2].iter().all(|name| variables.0.contains_key(*name));
        let profile = match profile {
            // With keys in the environment, the files are not needed.
            Err(_) if has_keys => None,
            profile => Some(profile.map_err(|error| {
                io::Error::other(format!(
                    "could not read AWS's files: {error}\nhint: {}",
                    files.hint()
                ))
            })?),
        };
        let of_profile = |key| profile.as_ref().and_then(|it| it.get(key)).map(String::from);
        // A location's own profile wins over the environment, which is for all locations.
        let choose = |key, names: &[&str]| {
            let own = of_profile(key).filter(|_| settings.profile.is_some());
            own.or(variables.first(names))
        };
        let endpoint = (settings.endpoint.clone())
            .or(choose(
                "endpoint_url",
                &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"],
            ))
            .or(of_profile("endpoint_url"));
        let endpoint =
            endpoint.map(|it| http::endpoint(&it, "AWS_ENDPOINT_URL or --storage")).transpose()?;
        let named =
            settings.region.clone().or(choose("region", &["AWS_REGION", "AWS_DEFAULT_REGION"]));
        let region = named.clone().or(of_profile("region")).unwrap_or("us-east-1".into());
        if !is_region(&region) {
            return Err(io::Error::other(format!(
                "{region:?} is no region\nhint: Check AWS_REGION, or region in --storage."
            )));
        }
        let ca_bundle =
            choose("ca_bundle", &["AWS_CA_BUNDLE"]).or(of_profile("ca_bundle")).map(PathBuf::from);
        let is_secure = endpoint.as_ref().is_none_or(|url| url.scheme() == "https");
        let (encryption, customer_key) = encryption(&variables)?;
        let for_tokens = for_token_service(&variables, endpoint.as_ref(), &region);
        Ok(Self {
            bucket: bucket.into(),
            endpoint,
            is_bucket_in_host: variables.is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"),
            region: Mutex::new(region.clone()),
            is_region_named: named.is_some(),
            client: HttpClient::new(is_secure, ca_bundle.as_deref())?,
            context: credentials::context(&for_tokens, ca_bundle).with_file_read(files.clone()),
            keys: Renewing::new(),
            source: match profile.filter(|_| !has_keys) {
                None => KeySource::Variables,
                Some(profile) => source_of(&profile, &variables, &files)?,
            },
            pays: variables.first(&["AWS_REQUEST_PAYER"]).is_some_and(|it| it == "requester")
                || variables.is_on("AWS_REQUEST_PAYER"),
            encryption,
            customer_key,
            parts_max: parts_max(&variables)?,
            silence_max: silence_max(&variables)?,
        })
    }

    pub async fn send(&self, request: &HttpRequest) -> Attempted<(HttpReply, Signature)> {
        let (keys, region) = (self.keys().await?, self.region.lock().clone());
        let mut head = request.head(&self.root(&region))?;
        // The signature covers the body through its MD5.
        head.headers
            .insert("x-amz-content-sha256", ::http::HeaderValue::from_static("UNSIGNED-PAYLOAD"));
        if self.pays {
            head.headers
                .insert("x-amz-request-payer", ::http::HeaderValue::from_static("requester"));
        }
        let signer = RequestSigner::new("s3", &region);
        let signed = signer.sign_request(&self.context, &mut head, Some(&keys), None).await;
        signed.map_err(|_| {
            Setback::other(format!(
                "the credentials have characters that no key has\nhint: {}",
                self.source.advice()
            ))
        })?;
        Ok((self.client.send(head, request).await?, Signature { keys, region }))
    }

    fn root(&self, region: &str) -> String {
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = self.endpoint.as_ref().map(|url| url.as_str().trim_end_matches('/'));
        match (endpoint, self.is_bucket_in_host) {
            (Some(endpoint), true) => endpoint.into(),
            (Some(endpoint), false) => format!("{endpoint}/{}", self.bucket),
            (None, true) => format!("https://{}.s3.{region}.{domain}", self.bucket),
            (None, false) => format!("https://s3.{region}.{domain}/{}", self.bucket),
        }
    }

    /// Moves to the region that the store has named, unless the user has named one.
    pub fn follow(&self, region: &str) -> bool {
        let may = !self.is_region_named && is_region(region);
        if may {
            *self.region.lock() = region.into();
        }
        may
    }

    async fn keys(&self) -> Attempted<Arc<Credential>> {
        self.keys.get(self.issue()).await
    }

    /// Reads the credentials again, and says whether they are now others than `used`.
    pub async fn has_other_keys(&self, used: &Arc<Credential>) -> bool {
        self.keys.doubt(used).await;
        let all = |it: &Credential| {
            (it.access_key_id.clone(), it.secret_access_key.clone(), it.session_token.clone())
        };
        self.keys().await.is_ok_and(|now| all(&now) != all(used))
    }

    async fn issue(&self) -> Attempted<Issued<Credential>> {
        let (context, mut chain) = (&self.context, DefaultCredentialProvider::builder());
        let failed = |error| not_issued(&error, &self.source.advice());
        let may_ask_instance =
            matches!(self.source, KeySource::Profile { may_ask_instance: true, .. });
        if !may_ask_instance {
            chain = chain.no_imds().no_ecs().no_web_identity();
        }
        let profile = SharedConfig::new().load(context).await.ok();
        let get = |key| profile.as_ref().and_then(|profile| profile.get(key));
        let is_settled = matches!(self.source, KeySource::Variables)
            || ["role_arn", "aws_access_key_id"].iter().any(|key| get(key).is_some());
        // The chain would pass over a failure of these two in silence, and go on to another identity.
        let found = match get("credential_process").filter(|_| !is_settled) {
            Some(command) => {
                ProcessCredentialProvider::new()
                    .with_command(command)
                    .provide_credential(context)
                    .await
            }
            None if may_ask_instance
                && !is_settled
                && context.env_var("AWS_WEB_IDENTITY_TOKEN_FILE").is_some() =>
            {
                AssumeRoleWithWebIdentityCredentialProvider::new().provide_credential(context).await
            }
            None => chain.build().provide_credential(context).await,
        };
        let none =
            || Setback::other(format!("there are no credentials\nhint: {}", self.source.advice()));
        let keys = found.map_err(failed)?.ok_or_else(none)?;
        // The signer would refuse what is about to expire, and only the store can judge that.
        Ok((Credential { expires_in: None, ..keys.clone() }, keys.expires_in))
    }
}

impl KeySource {
    /// What to check if its credentials do not work.
    pub fn advice(&self) -> String {
        match self {
            Self::Variables => {
                "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN.".into()
            }
            Self::Profile { name, may_ask_instance: false } => {
                format!("Check the AWS profile {name:?}.")
            }
            Self::Profile { name, .. } => format!(
                "Check the role of this instance or container, and the AWS profile {name:?}."
            ),
        }
    }
}

/// The environment as the library is to see it.
fn variables_for(settings: &LocationSettings) -> Variables {
    let mut variables = Variables::read();
    if let Some(profile) = &settings.profile {
        variables.0.retain(|name, _| !KEY_VARIABLES.contains(&name.as_str()));
        variables.0.insert("AWS_PROFILE".into(), profile.clone());
    }
    for (old, new) in [
        ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"),
        ("AWS_DEFAULT_PROFILE", "AWS_PROFILE"),
    ] {
        if let Some(value) = variables.first(&[new, old]) {
            variables.0.insert(new.into(), value);
        }
    }
    variables
}

/// It is in the bucket's region. Other stores have it at their own endpoint, and Amazon has not.
fn for_token_service(variables: &Variables, endpoint: Option<&Url>, region: &str) -> Variables {
    let mut all = variables.0.clone();
    all.remove("AWS_ENDPOINT_URL");
    let own = endpoint.map(Url::as_str).filter(|url| !url.contains(".amazonaws.com"));
    all.extend(own.map(|url| ("AWS_ENDPOINT_URL".into(), url.trim_end_matches('/').into())));
    all.insert("AWS_REGION".into(), region.into());
    Variables(all)
}

fn source_of(
    profile: &Profile,
    variables: &Variables,
    files: &ProfileFiles,
) -> io::Result<KeySource> {
    let ways =
        ["aws_access_key_id", "credential_process", "role_arn", "sso_session", "sso_start_url"];
    let (name, may_ask_instance) = (profile.name().into(), variables.is_on(OPT_IN));
    // A name that is misspelt must not lead to the instance's role.
    let is_named = variables.0.contains_key("AWS_PROFILE");
    let exists = ["region", "endpoint_url", "ca_bundle", "output"]
        .iter()
        .any(|key| profile.get(key).is_some());
    if may_ask_instance && (exists || !is_named)
        || ways.iter().any(|way| profile.get(way).is_some())
    {
        return Ok(KeySource::Profile { name, may_ask_instance });
    }
    let troubles = files.troubles();
    Err(io::Error::other(match is_named {
        true => format!(
            "there are no credentials in the AWS profile {name:?}{troubles}\
             \nhint: Check its name, and that this user can read ~/.aws/config and ~/.aws/credentials."
        ),
        false => format!(
            "there are no credentials{troubles}\nhint: Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name an AWS \
             profile. To use the credentials of this instance or container, set {OPT_IN}=1."
        ),
    }))
}

fn is_region(text: &str) -> bool {
    (1..64).contains(&text.len())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it))
}

/// The headers for encryption by the store: with its key, and with the customer's.
fn encryption(variables: &Variables) -> io::Result<(Headers, Headers)> {
    let Some(kind) = variables.first(&["AWS_SERVER_SIDE_ENCRYPTION"]) else {
        return Ok(Default::default());
    };
    if kind != "sse-c" {
        let details = [
            ("x-amz-server-side-encryption-aws-kms-key-id", "AWS_SSE_KMS_KEY_ID"),
            ("x-amz-server-side-encryption-bucket-key-enabled", "AWS_SSE_BUCKET_KEY_ENABLED"),
        ];
        let details = details
            .into_iter()
            .filter_map(|(header, name)| Some((header, variables.first(&[name])?)));
        return Ok((details.chain([("x-amz-server-side-encryption", kind)]).collect(), Vec::new()));
    }
    let key = variables.first(&["AWS_SSE_CUSTOMER_KEY_BASE64"]);
    let wrong =
        || io::Error::other("sse-c needs a key\nhint: Give it in AWS_SSE_CUSTOMER_KEY_BASE64.");
    let (bytes, key) =
        key.and_then(|key| Some((base64_decode(&key).ok()?, key))).ok_or_else(wrong)?;
    let headers = vec![
        ("x-amz-server-side-encryption-customer-algorithm", "AES256".into()),
        ("x-amz-server-side-encryption-customer-key", key),
        ("x-amz-server-side-encryption-customer-key-md5", md5_in_base64(&bytes)),
    ];
    Ok((Vec::new(), headers))
}

/// A few stores allow fewer than Amazon's.
fn parts_max(variables: &Variables) -> io::Result<u64> {
    let Some(text) = variables.first(&["PBACKUP_S3_PARTS_MAX"]) else { return Ok(PARTS_MAX) };
    let wrong = || {
        io::Error::other(format!(
            "PBACKUP_S3_PARTS_MAX is {text:?}\nhint: Give a whole number, 2 or more."
        ))
    };
    text.parse()
        .ok()
        .filter(|parts| *parts >= 2)
        .map(|parts: u64| parts.min(PARTS_MAX))
        .ok_or_else(wrong)
}

fn silence_max(variables: &Variables) -> io::Result<Option<Duration>> {
    let Some(text) = variables.first(&["AWS_TIMEOUT"]) else { return Ok(None) };
    let time = text.parse::<SignedDuration>().ok().filter(SignedDuration::is_positive);
    let wrong = || {
        io::Error::other(format!(
            "AWS_TIMEOUT is {text:?}\nhint: Give a time with a unit, such as 30s."
        ))
    };
    time.map(|time| Some(time.unsigned_abs())).ok_or_else(wrong)
}

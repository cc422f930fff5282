//! Where a container is, and what signs the requests to it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use reqsign_azure_storage::{
    ClientSecretCredentialProvider, Credential, ImdsCredentialProvider, RequestSigner,
    WorkloadIdentityCredentialProvider,
};
use reqsign_core::hash::base64_decode;
use reqsign_core::{Context, ProvideCredential, SignRequest};

use crate::remote::backend::{Attempted, Setback};
use crate::remote::credentials::{self, Issued, Renewing, not_issued};
use crate::remote::http::{self, HttpClient, HttpReply, HttpRequest};
use crate::remote::settings::{LocationSettings, Variables};

const OPT_IN: &str = "PBACKUP_AZURE_INSTANCE_CREDENTIALS";
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
/// The first with the tier Cold.
const API_VERSION: &str = "2021-12-02";

pub struct AzureAccount {
    /// The URL of the container.
    root: String,
    client: HttpClient,
    context: Context,
    variables: Variables,
    file: Option<PathBuf>,
    keys: Renewing<AzureKeys>,
    /// What to check if the credentials do not work.
    pub advice: String,
}

pub struct AzureKeys(Credential);

impl AzureKeys {
    pub fn secret(&self) -> &str {
        match &self.0 {
            Credential::SharedKey { account_key, .. } => account_key,
            Credential::SasToken { token, .. } | Credential::BearerToken { token, .. } => token,
        }
    }
}

/// What a connection string says, or the variables that stand for its parts.
struct AzureConnection {
    account: Option<String>,
    key: Option<String>,
    token: Option<String>,
    endpoint: Option<String>,
}

impl AzureConnection {
    fn read(file: Option<&Path>, variables: &Variables) -> io::Result<Self> {
        let unreadable = |path: &Path, error| {
            io::Error::other(format!(
                "could not read {path:?}: {error}\nhint: Check connection-file in --storage."
            ))
        };
        let text =
            file.map(|path| std::fs::read_to_string(path).map_err(|it| unreadable(path, it)));
        Ok(match text.transpose()?.or(variables.first(&[CONNECTION_STRING])) {
            Some(text) => Self::parse(&text),
            None => Self {
                account: variables.first(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]),
                key: variables.first(&[
                    "AZURE_STORAGE_KEY",
                    "AZURE_STORAGE_ACCOUNT_KEY",
                    "AZURE_STORAGE_ACCESS_KEY",
                ]),
                token: variables.first(&["AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"]),
                endpoint: variables
                    .first(&["AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"]),
            },
        })
    }

    /// As the portal shows it or `az` prints it, on one line or several.
    fn parse(text: &str) -> Self {
        let pairs = text
            .split([';', '\n', '\r'])
            .map(|it| it.trim_matches(['\u{feff}', ' ', '\t', '"', '\'']));
        let pairs = pairs.filter_map(|pair| pair.split_once('='));
        let mut all: HashMap<_, _> = pairs
            .map(|(name, it)| (name.trim().to_ascii_lowercase(), it.trim().to_owned()))
            .collect();
        let mut take = |name| all.remove(name).filter(|value| !value.is_empty());
        let (account, scheme) =
            (take("accountname"), take("defaultendpointsprotocol").unwrap_or("https".into()));
        let by_suffix = account
            .as_ref()
            .zip(take("endpointsuffix"))
            .map(|(account, suffix)| format!("{scheme}://{account}.blob.{suffix}"));
        Self {
            account,
            key: take("accountkey"),
            token: take("sharedaccesssignature"),
            endpoint: take("blobendpoint").or(by_suffix),
        }
    }
}

impl AzureAccount {
    pub fn new(container: &str, settings: &LocationSettings) -> io::Result<Self> {
        let (variables, file) = (Variables::read(), settings.connection_file.clone());
        let advice = match (&file, variables.first(&[CONNECTION_STRING])) {
            (Some(file), _) => format!("Check the connection string in {file:?}."),
            (None, Some(_)) => format!("Check {CONNECTION_STRING}."),
            (None, None) => format!(
                "Set {CONNECTION_STRING}, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN."
            ),
        };
        let AzureConnection { account, endpoint, .. } =
            AzureConnection::read(file.as_deref(), &variables)?;
        let account = account.filter(|name| name.chars().all(|it| it.is_ascii_alphanumeric()));
        let usual = account.map(|account| format!("https://{account}.blob.core.windows.net"));
        let Some(endpoint) = settings.endpoint.clone().or(endpoint).or(usual) else {
            return Err(io::Error::other(format!(
                "no valid storage account is named\nhint: {advice}"
            )));
        };
        let endpoint =
            http::endpoint(&endpoint, "BlobEndpoint, AZURE_STORAGE_SERVICE_ENDPOINT or --storage")?;
        Ok(Self {
            root: format!("{}/{container}", endpoint.as_str().trim_end_matches('/')),
            client: HttpClient::new(endpoint.scheme() == "https", None)?,
            context: credentials::context(&variables, None),
            keys: Renewing::new(),
            variables,
            file,
            advice,
        })
    }

    pub async fn send(&self, request: &HttpRequest) -> Attempted<(HttpReply, Arc<AzureKeys>)> {
        let (keys, mut head) = (self.keys.get(self.issue()).await?, request.head(&self.root)?);
        head.headers.insert("x-ms-version", ::http::HeaderValue::from_static(API_VERSION));
        let signed =
            RequestSigner::new().sign_request(&self.context, &mut head, Some(&keys.0), None).await;
        signed.map_err(|_| {
            Setback::other(format!("the credentials are not well formed\nhint: {}", self.advice))
        })?;
        Ok((self.client.send(head, request).await?, keys))
    }

    /// Reads the credentials again, and says whether they are now others than `used`.
    pub async fn has_other_keys(&self, used: &Arc<AzureKeys>) -> bool {
        // An identity gets a new token each time that it asks.
        if matches!(used.0, Credential::BearerToken { .. }) {
            return false;
        }
        self.keys.doubt(used).await;
        self.keys.get(self.issue()).await.is_ok_and(|now| now.secret() != used.secret())
    }

    async fn issue(&self) -> Attempted<Issued<AzureKeys>> {
        let refuse = |why: &str| Setback::other(format!("{why}\nhint: {}", self.advice));
        let mut keys = match AzureConnection::read(self.file.as_deref(), &self.variables)? {
            AzureConnection { key: Some(key), .. } if base64_decode(&key).is_err() => return Err(refuse("the account key is not base64")),
            AzureConnection { key: Some(key), account: Some(account), .. } => Credential::with_shared_key(&account, &key),
            AzureConnection { token: Some(token), .. } => Credential::with_sas_token(&token),
            AzureConnection { key: Some(_), .. } => return Err(refuse("the key lacks the name of its account")),
            _ => self.identity().await?.ok_or_else(|| {
                Setback::other(format!("there are no credentials\nhint: {} To use the managed identity of this host, set {OPT_IN}=1.", self.advice))
            })?,
        };
        // The signer would refuse what is about to expire, and only the store can judge that.
        let expires = if let Credential::BearerToken { expires_in, .. } = &mut keys {
            expires_in.take()
        } else {
            None
        };
        Ok((AzureKeys(keys), expires))
    }

    /// A token of Microsoft Entra.
    async fn identity(&self) -> Attempted<Option<Credential>> {
        let (context, has) = (&self.context, |name| self.variables.0.contains_key(name));
        let found = if has("AZURE_CLIENT_SECRET") {
            ClientSecretCredentialProvider::new().provide_credential(context).await
        } else if has("AZURE_FEDERATED_TOKEN_FILE") {
            WorkloadIdentityCredentialProvider::new().provide_credential(context).await
        } else if self.variables.is_on(OPT_IN) {
            ImdsCredentialProvider::new().provide_credential(context).await
        } else {
            Ok(None)
        };
        found.map_err(|error| {
            not_issued(&error, "Check AZURE_TENANT_ID, AZURE_CLIENT_ID and the identity's secret.")
        })
    }
}

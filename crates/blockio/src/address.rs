//! The one place that tells from a path where it leads.

use std::io;
use std::path::{Path, PathBuf};

/// A kind of storage other than this host's directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// `s3://BUCKET/PREFIX`.
    S3,
    /// `az://CONTAINER/PREFIX`.
    Azure,
    /// `sftp://USER@HOST:PORT/PATH`.
    Sftp,
}

impl Scheme {
    /// Gives nothing for a path of this host.
    pub fn of(path: &Path) -> Option<Self> {
        let text = path.as_os_str().as_encoded_bytes();
        let all = [Self::S3, Self::Azure, Self::Sftp];
        all.into_iter().find(|scheme| text.starts_with(scheme.start().as_bytes()))
    }

    fn start(self) -> &'static str {
        match self {
            Self::S3 => "s3://",
            Self::Azure => "az://",
            Self::Sftp => "sftp://",
        }
    }

    /// How its addresses are written.
    pub fn form(self) -> &'static str {
        match self {
            Self::S3 => "s3://BUCKET/PREFIX",
            Self::Azure => "az://CONTAINER/PREFIX",
            Self::Sftp => "sftp://USER@HOST[:PORT]/PATH",
        }
    }

    /// Whether a directory there has to be made, and can be empty. Otherwise it is only a prefix.
    pub fn has_directories(self) -> bool {
        self == Self::Sftp
    }
}

/// Whether `path` leads to S3, Azure or an SFTP server, rather than to a file of this host.
pub fn is_object(path: &Path) -> bool {
    Scheme::of(path).is_some()
}

/// Whether a directory at `path` is only the prefix of what lies below it.
pub fn is_prefix(path: &Path) -> bool {
    Scheme::of(path).is_some_and(|scheme| !scheme.has_directories())
}

/// A path that has a [`Scheme`], taken apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The kind of storage.
    pub scheme: Scheme,
    /// The bucket, the container, or the user and the host.
    pub authority: String,
    /// The names below that, with one slash between two.
    pub key: String,
}

impl RemoteAddress {
    /// Doubled and trailing slashes mean nothing.
    pub fn parse(path: &Path) -> io::Result<Self> {
        let scheme = Scheme::of(path).ok_or_else(|| io::Error::other("it has no known scheme"))?;
        let invalid = |why: &str| {
            io::Error::other(format!("the address {why}\nhint: Give {}.", scheme.form()))
        };
        let text = path.to_str().ok_or_else(|| invalid("is not UTF-8"))?;
        let mut names = text[scheme.start().len()..].split('/').filter(|name| !name.is_empty());
        let (authority, names) = (names.next().unwrap_or_default(), Vec::from_iter(names));
        if text.contains(char::is_control) || names.iter().any(|name| [".", ".."].contains(name)) {
            return Err(invalid("has . or .. or a control character in it"));
        }
        let signs = if scheme == Scheme::Sftp { "-._@:[]\\+" } else { "-._:$" };
        if authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':')) {
            return Err(invalid("must not hold a password"));
        }
        if scheme != Scheme::Sftp && has_signature(text) {
            return Err(invalid("must not hold a token"));
        }
        if authority.is_empty()
            || authority.starts_with('-')
            || !authority.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
        {
            return Err(invalid("is not valid"));
        }
        Ok(Self { scheme, authority: authority.into(), key: names.join("/") })
    }

    /// The one way to write it.
    pub fn path(&self) -> PathBuf {
        let Self { scheme, authority, key } = self;
        format!("{}{authority}/{key}", scheme.start()).trim_end_matches('/').into()
    }

    /// The user, the host and the port of an SFTP address.
    pub fn login(&self) -> (Option<&str>, &str, Option<&str>) {
        let (user, place) = self.authority.rsplit_once('@').unzip();
        let place = place.unwrap_or(&self.authority);
        let (host, port) = place.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unzip();
        (user, host.unwrap_or(place).trim_matches(['[', ']']), port)
    }

    /// Another key in the same place.
    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }
}

/// Whether it ends in the query of a shared access signature, or of a presigned URL.
fn has_signature(address: &str) -> bool {
    let query = address.split_once('?').unwrap_or_default().1.to_ascii_lowercase();
    query.split('&').any(|part| part.starts_with("sig=") || part.starts_with("x-amz-signature="))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_one_spelling_and_cannot_lead_elsewhere() {
        let path =
            |text: &str| RemoteAddress::parse(text.as_ref()).map(|it| it.path().into_os_string());
        assert_eq!(path("s3://b//x/y/").unwrap(), "s3://b/x/y");
        assert_eq!(path("az://c/").unwrap(), "az://c");
        assert_eq!(path("sftp://u@[::1]:22/a b").unwrap(), "sftp://u@[::1]:22/a b");
        for text in [
            "s3://",
            "s3://b/../c",
            "s3://b\n",
            "s3://b?x/y",
            "az://c/x?sv=1&sig=a",
            "sftp://u:p@h/x",
            "sftp://-oX/y",
        ] {
            assert!(path(text).is_err(), "{text:?}");
        }
    }
}

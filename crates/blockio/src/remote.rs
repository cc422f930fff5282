//! Storage on other hosts: S3, Azure Blob storage and SFTP.
//!
//! Each is a `backend`, which makes single requests and says whether a failure may pass. All else
//! is shared. A `link` repeats requests and paces them, an `upload` appears whole when it ends, a
//! `download` reads ranges, and a `lease` takes the place of a lock.
#![cfg_attr(
    not(all(feature = "s3", feature = "azure", feature = "sftp")),
    allow(unused, reason = "each back end uses a part of what is shared")
)]

#[cfg(feature = "azure")]
mod azure;
mod backend;
#[cfg(feature = "_http")]
mod credentials;
mod download;
#[cfg(feature = "_http")]
mod flat;
#[cfg(feature = "_http")]
mod http;
mod lease;
mod link;
mod pace;
mod prefetch;
mod promises;
mod recent;
mod removal;
mod renewals;
mod retention;
mod retry;
mod runtime;
#[cfg(feature = "s3")]
mod s3;
mod settings;
#[cfg(feature = "sftp")]
mod sftp;
mod site;
#[cfg(feature = "_http")]
mod tls;
mod upload;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use self::backend::Backend;
pub use self::backend::ObjectRole;
pub use self::download::Download;
pub use self::lease::RemoteLease;
use self::link::StoreLink;
pub use self::retention::{HiddenVersion, ObjectLock};
use self::retry::Retries;
pub use self::settings::{LocationSettings, LockMode, RemoteOptions};
pub use self::site::RemotePlace;
use self::site::RemoteSite;
pub use self::upload::Upload;
use crate::Stop;
use crate::address::{RemoteAddress, Scheme};

/// The stores that one command uses. None is contacted before it is needed.
#[derive(Default)]
pub struct Remotes {
    /// By the longest location that has settings, or else by the root.
    sites: Mutex<HashMap<PathBuf, Arc<RemoteSite>>>,
    options: RemoteOptions,
    stop: Stop,
}

impl Remotes {
    pub fn new(stop: &Stop, options: RemoteOptions) -> Self {
        Self { sites: Mutex::default(), options, stop: stop.clone() }
    }

    pub fn locate(&self, path: &Path) -> io::Result<RemotePlace> {
        let (address, mut sites) = (RemoteAddress::parse(path)?, self.sites.lock());
        let settings = LocationSettings::at(&address, &self.options.locations);
        if !sites.contains_key(&settings.location) {
            let site = self.connect(&address, &settings)?;
            sites.insert(settings.location.clone(), Arc::new(site));
        }
        Ok(RemotePlace { site: Arc::clone(&sites[&settings.location]), address })
    }

    fn connect(
        &self,
        address: &RemoteAddress,
        settings: &LocationSettings,
    ) -> io::Result<RemoteSite> {
        runtime::start()?;
        let backend = backend(address, settings)?;
        let retries = Retries::new(settings, backend.traits(), &self.options, &self.stop);
        Ok(RemoteSite::new(StoreLink::new(backend, retries), &self.options))
    }

    /// Whether a store was given up for failures that may pass. It then gets a new chance.
    pub fn forgive_outage(&self) -> bool {
        self.sites.lock().extract_if(|_, site| site.link.retries.has_given_up()).count() > 0
    }

    /// The locations whose settings served nothing, while a place of their kind had none.
    pub fn missed_locations(&self) -> Vec<PathBuf> {
        let (sites, all) = (self.sites.lock(), &self.options.locations);
        let bare =
            Vec::from_iter(sites.keys().filter(|used| !all.iter().any(|it| it.apply_at(used))));
        let is_missed = |settings: &&LocationSettings| {
            !sites.keys().any(|used| settings.apply_at(used))
                && bare.iter().any(|used| Scheme::of(used) == Scheme::of(&settings.location))
        };
        all.iter().filter(is_missed).map(|settings| settings.location.clone()).collect()
    }
}

fn backend(address: &RemoteAddress, settings: &LocationSettings) -> io::Result<Box<dyn Backend>> {
    match address.scheme {
        #[cfg(feature = "s3")]
        Scheme::S3 => Ok(Box::new(s3::S3Bucket::new(&address.authority, settings)?)),
        #[cfg(feature = "azure")]
        Scheme::Azure => Ok(Box::new(azure::AzureContainer::new(&address.authority, settings)?)),
        #[cfg(feature = "sftp")]
        Scheme::Sftp => Ok(Box::new(sftp::SftpHost::new(address, settings)?)),
        #[cfg(not(all(feature = "s3", feature = "azure", feature = "sftp")))]
        scheme => Err(io::Error::other(format!(
            "this pbackup was built without support for {}\nhint: Install one that was built with the default features.",
            scheme.form()
        ))),
    }
}

//! The flags that say how an output is written.

use std::path::PathBuf;

use blockio::Durability;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use compress::Spec;
use postgres::checksum::Algorithm;
use postgres::tablespace::Mapping;
use store::{Format, Recipient};

use super::{Usage, values};

/// How `take` and `combine` write.
#[derive(Args, Clone)]
pub struct Writing {
    /// The directory to write, new or empty; a striped backup takes one on each mount, or
    /// s3://BUCKET/PREFIX
    #[arg(short = 'o', long = "output", value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub outputs: Vec<PathBuf>,
    /// striped, plain (p) or tar (t) [default: striped for take, plain for combine]
    #[arg(short = 'F', long, value_parser = values::format)]
    pub format: Option<Format>,
    /// none, zstd, lz4 or gzip, with :LEVEL or :level=N,pages,workers=N,long; zstd:level=1,pages
    /// is faster and smaller, but only pbackup reads it [default: zstd:3 for striped, otherwise none]
    #[arg(short = 'Z', long, value_name = "SPEC", overrides_with = "gzip")]
    pub compress: Option<Spec>,
    /// The same as -Z gzip
    #[arg(short = 'z', long)]
    pub gzip: bool,
    /// Put the tablespace that is at OLD into NEW (repeats)
    #[arg(short = 'T', long = "tablespace-mapping", value_name = "OLD=NEW")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Mapping::parse(&text)))]
    pub mappings: Vec<Mapping>,
    /// Put each piece of a striped backup on N destinations
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count::<1024>)]
    pub copies: usize,
    #[command(flatten)]
    pub encryption: Encryption,
    /// Writers for each device [default: found by trial while writing]
    #[arg(long, value_name = "N", value_parser = values::count::<64>)]
    pub writers: Option<usize>,
    /// NONE, CRC32C, SHA224, SHA256, SHA384 or SHA512
    #[arg(long, value_name = "ALGORITHM", default_value = "CRC32C")]
    pub manifest_checksums: Algorithm,
    #[command(flatten)]
    pub syncing: Syncing,
}

#[derive(Args, Clone, Default)]
pub struct Encryption {
    /// Encrypt to this age public key; any one of them can decrypt (repeats)
    #[arg(long = "encrypt-to", value_name = "AGE_PUBLIC_KEY", value_parser = values::Recipients)]
    #[arg(help_heading = "Encryption")]
    pub recipients: Vec<Recipient>,
}

impl Encryption {
    pub fn validate(&self) -> Result<(), Usage> {
        let mixed = || Usage("--encrypt-to cannot mix post-quantum keys with others".into());
        Recipient::go_together(&self.recipients).then_some(()).ok_or_else(mixed)
    }
}

#[derive(Args, Clone, Copy)]
pub struct Syncing {
    /// Do not wait until the output is safe on disk
    #[arg(short = 'N', long)]
    no_sync: bool,
    /// How to make the output safe on disk
    #[arg(long, value_name = "METHOD", default_value = "fsync", ignore_case = true)]
    sync_method: SyncMethod,
}

#[derive(Clone, Copy, ValueEnum)]
enum SyncMethod {
    Fsync,
    Syncfs,
}

impl Writing {
    /// A plain tree, without checksums for a manifest.
    pub fn plain(output: PathBuf, syncing: Syncing) -> Self {
        Self {
            outputs: vec![output],
            format: None,
            compress: None,
            gzip: false,
            mappings: Vec::new(),
            copies: 1,
            encryption: Encryption::default(),
            writers: None,
            manifest_checksums: Algorithm::None,
            syncing,
        }
    }
}

impl Syncing {
    pub const NONE: Self = Self { no_sync: true, sync_method: SyncMethod::Fsync };

    pub fn durability(&self) -> Durability {
        match self.sync_method {
            _ if self.no_sync => Durability::None,
            SyncMethod::Fsync => Durability::Fsync,
            SyncMethod::Syncfs => Durability::Syncfs,
        }
    }
}

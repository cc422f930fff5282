//! The flags that say how an output is written.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use engine::Codec;
use engine::{Algorithm, Durability, Format, Mapping, Recipient, Spec, WriteOptions};

use super::values;

/// How `take` and `combine` write.
#[derive(Args, Clone)]
pub struct WritingArgs {
    /// The directory to write, new or empty; a striped backup takes one on each mount, or
    /// s3://BUCKET/PREFIX, az://CONTAINER/PREFIX or sftp://USER@HOST/PATH
    #[arg(short = 'o', long = "output", value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub outputs: Vec<PathBuf>,
    /// striped, plain (p) or tar (t) [default: striped for take, plain for combine]
    #[arg(short = 'F', long, value_parser = values::format)]
    #[arg(help_heading = "Format")]
    pub format: Option<Format>,
    /// none, zstd, lz4 or gzip, with :LEVEL or :level=N,columns|pages,workers=N,long; zstd:level=1,columns
    /// is faster and smaller, but only pbackup reads it [default: zstd:3 for striped, otherwise none]
    #[arg(short = 'Z', long, value_name = "SPEC", overrides_with = "gzip")]
    #[arg(help_heading = "Format")]
    pub compress: Option<Spec>,
    /// The same as -Z gzip
    #[arg(short = 'z', long, help_heading = "Format")]
    pub gzip: bool,
    /// Put the tablespace that is at OLD into NEW (repeats)
    #[arg(short = 'T', long = "tablespace-mapping", value_name = "OLD=NEW")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Mapping::parse(&text)))]
    #[arg(help_heading = "Format")]
    pub mappings: Vec<Mapping>,
    /// Put each piece of a striped backup on N destinations
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count::<1024>)]
    #[arg(help_heading = "Safety")]
    pub copies: usize,
    /// Add parity, so that any M destinations of a striped backup may be lost
    #[arg(long, value_name = "M", default_value = "0", value_parser = values::count_or_zero::<1024>)]
    #[arg(help_heading = "Safety")]
    pub parity: usize,
    /// The most that one file of a striped backup holds, such as 512M [default: 4G]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    #[arg(help_heading = "Format")]
    pub volume_size: Option<u64>,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    /// Writers for each device [default: found by trial while writing]
    #[arg(long, value_name = "N", value_parser = values::count::<64>)]
    #[arg(help_heading = "Speed")]
    pub writers: Option<usize>,
    /// NONE, CRC32C, SHA224, SHA256, SHA384 or SHA512
    #[arg(long, value_name = "ALGORITHM", default_value = "CRC32C")]
    #[arg(help_heading = "Format")]
    pub manifest_checksums: Algorithm,
    #[command(flatten)]
    pub syncing: SyncingArgs,
}

#[derive(Args, Clone, Default)]
pub struct EncryptionArgs {
    /// Encrypt to this age public key; any one of them can decrypt (repeats)
    #[arg(long = "encrypt-to", value_name = "AGE_PUBLIC_KEY", value_parser = values::Recipients)]
    #[arg(help_heading = "Encryption")]
    pub recipients: Vec<Recipient>,
}

#[derive(Args, Clone, Copy)]
pub struct SyncingArgs {
    /// Do not wait until the output is safe on disk
    #[arg(short = 'N', long, help_heading = "Safety")]
    no_sync: bool,
    /// How to make the output safe on disk
    #[arg(long, value_name = "METHOD", default_value = "fsync", ignore_case = true)]
    #[arg(value_parser = values::one_of(&[("fsync", Durability::Fsync), ("syncfs", Durability::Syncfs)]))]
    #[arg(help_heading = "Safety")]
    sync_method: Durability,
}

impl WritingArgs {
    pub fn options(&self) -> WriteOptions {
        let mut options = WriteOptions::default();
        Self {
            outputs: options.outputs,
            format: options.format,
            mappings: options.mappings,
            copies: options.copies,
            parity: options.parity,
            encryption: EncryptionArgs { recipients: options.recipients },
            writers: options.writers,
            manifest_checksums: options.manifest_checksums,
            ..
        } = self.clone();
        options.compression = self.compress.or(self.gzip.then(|| Spec::new(Codec::Gzip)));
        options.volume_bytes = self.volume_size.and_then(NonZeroU64::new);
        options.durability = self.syncing.durability();
        options
    }
}

impl SyncingArgs {
    pub fn durability(&self) -> Durability {
        if self.no_sync { Durability::None } else { self.sync_method }
    }
}

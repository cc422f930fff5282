//! Reading the stretches of volumes, from the rest of their group where they are lost or damaged.
//!
//! It works on the files as they are stored, and so needs no key.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::in_parallel;

use super::super::cache::DecodedFrame;
use super::super::{Defects, Opener};
use super::buffers::GroupBuffers;
use super::found::FoundVolume;
use crate::catalog::Volume;
use crate::layout::VolumeNumber;
use crate::parity::{self, ParityGroup, Stretch};
use crate::{Error, FrameNumber, Result};

/// A resumed take keeps a parity file of which half is in use. Beyond that, only groups that were in
/// memory when a destination filled up leave parity unused.
const UNUSED_BYTES_MAX: u64 = 16 << 30;

/// The parity groups of a backup, by the places of their stretches.
pub struct ParityMap {
    groups: Vec<ParityGroup>,
    by_number: HashMap<VolumeNumber, usize>,
    /// For each volume, its stretches in order.
    seats: Vec<Vec<StretchId>>,
    cache_id: u64,
}

#[derive(Clone, Copy)]
pub struct StretchId {
    group: u32,
    /// In the order of [`ParityGroup::stretches`].
    place: u8,
}

/// Heals the volumes of one backup. What it finds wrong goes to `defects`.
#[derive(Clone, Copy)]
pub struct Healer<'a> {
    pub map: &'a ParityMap,
    pub volumes: &'a [FoundVolume],
    pub opener: &'a Opener,
    pub defects: &'a Defects,
}

impl ParityMap {
    /// Gives nothing unless the groups cover each of `listed` once, apart from unused parity, and
    /// each has `count` parity stretches and no two stretches on one destination.
    pub fn new(
        groups: Vec<ParityGroup>,
        count: usize,
        listed: &[Volume],
        opener: &Opener,
    ) -> Option<Self> {
        let numbered = listed.iter().enumerate().map(|(at, volume)| Some((volume.number()?, at)));
        let by_number: HashMap<_, _> = numbered.collect::<Option<_>>()?;
        let mut seats = vec![Vec::new(); listed.len()];
        let mut destinations = Vec::new();
        for (group, number) in groups.iter().zip(0..) {
            destinations.clear();
            for (stretch, place) in group.stretches().zip(0..) {
                let at = *by_number.get(&stretch.volume)?;
                let is_parity = usize::from(place) >= group.data.len();
                (listed[at].parity_bytes.is_some() == is_parity).then_some(())?;
                (group.parity.len() == count && !destinations.contains(&listed[at].destination))
                    .then_some(())?;
                destinations.push(listed[at].destination);
                seats[at].push(StretchId { group: number, place });
            }
        }
        let used: u64 = groups.iter().flat_map(|it| &it.parity).map(|it| u64::from(it.bytes)).sum();
        let stored = listed.iter().filter_map(|it| it.parity_bytes).fold(0, u64::saturating_add);
        (stored <= 2 * used + UNUSED_BYTES_MAX).then_some(())?;
        let mut map =
            Self { groups, by_number, seats: Vec::new(), cache_id: opener.cache.join(false) };
        for (seats, volume) in seats.iter_mut().zip(listed) {
            seats.sort_by_key(|id| map.stretch(*id).offset);
            let gap_max = if volume.parity_bytes.is_some() { u64::MAX } else { 0 };
            let mut end = 0;
            for range in seats.iter().map(|id| map.stretch(*id).range()) {
                (range.start.checked_sub(end)? <= gap_max).then_some(())?;
                end = range.end;
            }
            (volume.bytes().checked_sub(end)? <= gap_max).then_some(())?;
        }
        map.seats = seats;
        Some(map)
    }

    pub fn stretch(&self, id: StretchId) -> &Stretch {
        let group = &self.groups[id.group as usize];
        group.stretches().nth(id.place.into()).expect("the id was made from it")
    }

    /// Those of a volume that overlap `range`.
    pub fn within(&self, volume: usize, range: Range<u64>) -> &[StretchId] {
        let all = &self.seats[volume];
        let rest = &all[all.partition_point(|id| self.stretch(*id).range().end <= range.start)..];
        &rest[..rest.partition_point(|id| self.stretch(*id).offset < range.end)]
    }

    fn group_of(&self, id: StretchId) -> &ParityGroup {
        &self.groups[id.group as usize]
    }
}

impl Healer<'_> {
    fn volume_of(&self, stretch: &Stretch) -> &FoundVolume {
        &self.volumes[self.map.by_number[&stretch.volume]]
    }

    fn is_on_disk(&self, stretch: &Stretch) -> bool {
        self.volume_of(stretch).has(&stretch.range())
    }

    /// Whether enough is on disk for `range` of a volume. Only reading shows damage.
    pub fn can_heal(&self, volume: usize, range: Range<u64>) -> bool {
        self.map.within(volume, range).iter().all(|id| {
            let group = self.map.group_of(*id);
            self.is_on_disk(self.map.stretch(*id))
                || group.stretches().filter(|it| self.is_on_disk(it)).count() >= group.data.len()
        })
    }

    fn is_at_hand(&self, stretch: &Stretch) -> bool {
        self.is_on_disk(stretch) && !self.volume_of(stretch).has_failed.load(Ordering::Relaxed)
    }

    /// Asks the kernel for all that reading `range` of a volume will need.
    pub fn read_ahead(&self, volume: usize, range: Range<u64>) {
        for id in self.map.within(volume, range) {
            let (own, group) = (self.map.stretch(*id), self.map.group_of(*id));
            let is_needed =
                |it: &&Stretch| self.is_at_hand(it) && (*it == own || !self.is_at_hand(own));
            for stretch in group.stretches().filter(is_needed).take(group.data.len()) {
                if let Ok(file) = self.opener.disk.open(&self.volume_of(stretch).path) {
                    file.read_ahead(stretch.range());
                }
            }
        }
    }

    /// Fills `out` from `offset` of a volume.
    pub fn read(&self, volume: usize, out: &mut [u8], offset: u64) -> Result<()> {
        let end = offset.saturating_add(out.len() as u64);
        if end > self.volumes[volume].whole.bytes {
            return Err(Error::damaged(&self.volumes[volume].path, "a frame lies beyond its end"));
        }
        for id in self.map.within(volume, offset..end) {
            let stretch = self.map.stretch(*id).range();
            let (from, to) = (stretch.start.max(offset), stretch.end.min(end));
            let part = &mut out[(from - offset) as usize..(to - offset) as usize];
            if stretch == (from..to) {
                self.read_stretch(*id, part)?;
                continue;
            }
            // The neighbouring frame needs the rest.
            let key = (self.map.cache_id.wrapping_add(id.place.into()), FrameNumber(id.group));
            let (cache, bytes) = (&self.opener.cache, (stretch.end - stretch.start) as usize);
            let slot = cache.slot(key, bytes);
            let mut slot = slot.lock();
            let whole = match &mut *slot {
                Some(whole) => whole,
                empty => {
                    let mut bytes = cache.buffer(bytes);
                    self.read_stretch(*id, &mut bytes)?;
                    empty.insert(DecodedFrame { bytes, checked_piece: None })
                }
            };
            part.copy_from_slice(&whole.bytes[(from - stretch.start) as usize..][..part.len()]);
        }
        Ok(())
    }

    /// Fills `out` with a whole stretch.
    pub fn read_stretch(&self, id: StretchId, out: &mut [u8]) -> Result<()> {
        let (group, wanted) = (self.map.group_of(id), usize::from(id.place));
        let mut order: Vec<_> = group.stretches().enumerate().collect();
        order.retain(|(_, stretch)| self.is_on_disk(stretch));
        order.sort_by_key(|(place, stretch)| (!self.is_at_hand(stretch), *place != wanted));
        let (mut buffers, mut places, mut trouble) = (None, Vec::new(), None);
        for (place, stretch) in order {
            if place == wanted {
                match self.read_as_stored(stretch, out) {
                    Ok(()) => return Ok(()),
                    Err(error) => trouble = self.note(error)?.or(trouble),
                }
                continue;
            }
            let GroupBuffers(buffers) =
                buffers.get_or_insert_with(|| GroupBuffers::wait_for(group.data.len()));
            let room = buffers[places.len()].reset_to(stretch.bytes as usize);
            match self.read_as_stored(stretch, room) {
                Ok(()) => places.push(place),
                Err(error) => trouble = self.note(error)?.or(trouble),
            }
            if places.len() == group.data.len() {
                let known = places.into_iter().zip(buffers.iter().map(|it| &it[..]));
                parity::rebuild(group, &Vec::from_iter(known), wanted, out);
                return self.require_match(self.map.stretch(id), out, "its parity does not fit it");
            }
        }
        let path = &self.volume_of(self.map.stretch(id)).path;
        Err(trouble
            .unwrap_or_else(|| Error::damaged(path, "more is lost than parity makes up for")))
    }

    /// Returns `error` if it is trouble, and fails if it is no fault of any file.
    fn note(&self, error: Error) -> Result<Option<Error>> {
        if error.is_own_fault() {
            return Err(error);
        }
        self.defects.add(&error);
        Ok(Some(error).filter(Error::is_trouble))
    }

    pub fn read_as_stored(&self, stretch: &Stretch, out: &mut [u8]) -> Result<()> {
        self.opener.stop.check()?;
        let volume = self.volume_of(stretch);
        let read =
            self.opener.disk.open(&volume.path).and_then(|it| it.read_exact(out, stretch.offset));
        read.inspect_err(|error| {
            _ = volume.has_failed.fetch_or(error.is_trouble(), Ordering::Relaxed)
        })?;
        // Without the offset, so that a file with much damage is named once.
        self.require_match(stretch, out, "it does not match its checksums in the catalog")
    }

    fn require_match(&self, stretch: &Stretch, content: &[u8], detail: &str) -> Result<()> {
        let damage = || Error::damaged(&self.volume_of(stretch).path, detail);
        stretch.matches(content).then_some(()).ok_or_else(damage)
    }

    /// Reads every stretch, and computes each group's parity again. Says whether each group has
    /// enough of them left.
    pub fn audit(&self, jobs: usize) -> Result<bool> {
        let is_healable = AtomicBool::new(true);
        in_parallel(&self.map.groups, jobs, |group| {
            is_healable.fetch_and(self.audit_group(group)?, Ordering::Relaxed);
            Result::Ok(())
        })?;
        Ok(is_healable.into_inner())
    }

    fn audit_group(&self, group: &ParityGroup) -> Result<bool> {
        let buffers = &mut GroupBuffers::wait_for(group.stretches().count()).0;
        let (mut lost, mut is_data_whole) = (0, true);
        for ((place, stretch), buffer) in group.stretches().enumerate().zip(&mut *buffers) {
            let room = buffer.reset_to(stretch.bytes as usize);
            let is_lost = match self.is_at_hand(stretch).then(|| self.read_as_stored(stretch, room))
            {
                Some(Ok(())) => continue,
                Some(Err(error)) => self.note(error)?.is_none(),
                None => !self.is_on_disk(stretch),
            };
            lost += usize::from(is_lost);
            is_data_whole &= place >= group.data.len();
        }
        if is_data_whole {
            let (data, parity) = buffers.split_at_mut(group.data.len());
            let mut computed: Vec<_> = parity.iter_mut().map(|it| &mut it[..]).collect();
            parity::encode(&Vec::from_iter(data.iter().map(|it| &it[..])), &mut computed);
            for (stretch, content) in group.parity.iter().zip(computed) {
                let fit =
                    self.require_match(stretch, content, "it is not the parity of its volumes");
                fit.unwrap_or_else(|error| self.defects.add(&error));
            }
        }
        Ok(lost <= group.parity.len())
    }
}

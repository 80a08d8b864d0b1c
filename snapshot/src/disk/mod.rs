//! A VM's disk: a stack, under a top that takes the writes.

mod top;
mod vectored;

use std::io::{self, IoSlice, IoSliceMut};

use top::Top;
pub(crate) use top::recover;

use crate::{Change, Draft, PAGE_SIZE, Pages, Result, Stack};

pub struct Disk {
    below: Stack,
    top: Top,
}

impl Disk {
    /// The length that the file of a top must have, for a disk of this many pages.
    pub fn top_length(pages: u64) -> u64 {
        top::length(pages)
    }

    /// `top` is empty, and [`Disk::top_length`] long.
    pub fn new(below: Stack, top: Draft) -> Self {
        Self { top: Top::new(top, below.all()), below }
    }

    pub fn size(&self) -> u64 {
        self.below.all().bytes()
    }

    pub fn read(&self, offset: u64, mut buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        let length = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        let mut read = |piece: Pages, file| {
            let start = piece.offset().max(offset);
            let end = (piece.end * PAGE_SIZE).min(offset + length);
            vectored::read(file, start, (end - start) as usize, &mut buffers)
        };
        for (piece, in_top) in self.top.written().pieces(self.pages(offset, length)?) {
            if in_top {
                read(piece, Some(self.top.file()))?;
            } else {
                self.below
                    .pieces(piece)
                    .try_for_each(|(piece, layer)| read(piece, layer.map(|layer| layer.file())))?;
            }
        }
        Ok(())
    }

    /// A write that fails because the host's disk is full can be tried again, and so can a flush.
    pub fn write(&mut self, offset: u64, buffers: &mut [IoSlice<'_>]) -> io::Result<()> {
        let length = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        let pages = self.pages(offset, length)?;
        if length == 0 {
            return Ok(());
        }
        self.top.check_room(pages)?;
        // The top holds whole pages, so one that is written in part starts as a copy.
        for edge in [offset, offset + length].into_iter().filter(|edge| !edge.is_multiple_of(PAGE_SIZE)) {
            let page = Pages::one(edge / PAGE_SIZE);
            if !self.top.written().contains(page.start) {
                let mut bytes = [0; PAGE_SIZE as usize];
                self.read(page.offset(), &mut [IoSliceMut::new(&mut bytes)])?;
                self.write(page.offset(), &mut [IoSlice::new(&bytes)])?;
            }
        }
        vectored::write(self.top.file(), offset, buffers)?;
        self.top.note_written(pages, &self.below);
        Ok(())
    }

    /// Turns the whole pages among these bytes into zeros, and frees their storage.
    pub fn discard(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.pages(offset, length)?;
        self.top.discard(Pages::inside(offset, length), &self.below)
    }

    /// Makes the top durable. The layers below, and the manifest that names the top, are the
    /// folder's to make durable first.
    pub fn flush(&mut self) -> io::Result<()> {
        self.top.flush()
    }

    /// Fails once a flush has: the top's file may then lack pages, and must not become a layer.
    pub fn check(&self) -> io::Result<()> {
        self.top.check()
    }

    /// Turns the top into a layer, and goes on with the empty `next`.
    pub fn seal(&mut self, next: Draft) -> Result<Change> {
        self.grow(next, self.below.all().count())
    }

    /// Seals, and goes on with a disk of `pages`, for which `next` is long enough. A top cannot grow
    /// in place, since its bitmap follows its last page.
    pub fn grow(&mut self, next: Draft, pages: u64) -> Result<Change> {
        self.below = self.below.grown(pages);
        let (draft, change) = std::mem::replace(&mut self.top, Top::new(next, self.below.all())).finish();
        self.below = self.below.with_layer(draft.seal(change.data.count())?, &change);
        Ok(change)
    }

    /// Goes on over other layers with the same content.
    pub fn rebase(&mut self, below: Stack) {
        self.below = below;
    }

    fn pages(&self, offset: u64, length: u64) -> io::Result<Pages> {
        match offset.checked_add(length) {
            Some(end) if end <= self.size() => Ok(Pages::covering(offset, length)),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the request reaches past the end of the disk",
            )),
        }
    }
}

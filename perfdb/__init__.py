"""What was measured: every trial, and each solver's best, by problem and device."""

from perfdb.connection import DatabaseError
from perfdb.database import Database
from perfdb.entry import OUTCOMES, UNSAFE_OUTCOMES, Entry, JobRecord, Record, Search, Trial, best_records
from perfdb.runtime import ShippedRecords, UserRecords

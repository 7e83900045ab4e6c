"""Join a folder of PNG masks to a source's images, and work out their legend."""

from dataclasses import dataclass, replace

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.labels.legend import Legend, names_of_masks, values_in
from vlp.data.limits import BadSample
from vlp.data.sources.records import Record, Rejected, Source
from vlp.errors import InputError, abbreviated, option
from vlp.utils import console, parallel

MaskJob = tuple[FileSlice | bytes, FileSlice | None]


@dataclass(frozen=True)
class MaskOptions:
    """Where a build's masks are, what their classes are called, and which values are void."""

    folder: str
    classnames: str | None = None  # By default it is a classnames.txt near the folder.
    ignore: tuple[int, ...] | None = None
    encoding: str | None = None  # This is the encoding of the file of names.


def with_masks(source: Source, options: MaskOptions, workers: int | None = None) -> Source:
    """Return the source with a mask on each record, and with the masks' legend.

    A row is rejected if its mask is missing or unusable, or holds a value of no class.
    """
    folder = segmentation_maps.MaskFolder(options.folder, option("masks"))
    rows = list(source.rows)
    places = [place for place, row in enumerate(rows) if isinstance(row, Record)]
    records = [row for row in rows if isinstance(row, Record)]
    masks = folder.find([record.name for record in records])
    mask_values = []
    jobs = [(record.image, mask) for record, mask in zip(records, masks, strict=True)]
    with console.progress("reading masks", len(jobs)) as bar:
        for values in parallel.ordered_map(_values, jobs, workers if len(jobs) > 512 else 1):
            mask_values.append(values)
            bar.advance()
    if records and not (met := {v for each in mask_values if isinstance(each, list) for v in each}):
        raise InputError(
            f"No image has a usable mask in {options.folder}. The first is {records[0].name}: "
            f"{mask_values[0]}. A mask has its image's name, with .png."
        )
    if not records:
        return replace(source, rows=iter(rows))
    file = options.classnames or names_of_masks(options.folder)
    legend = Legend.of(met, file, options.ignore, encoding=options.encoding)
    strays = []
    for place, record, mask, values in zip(places, records, masks, mask_values, strict=True):
        if isinstance(values, BadSample):
            rows[place] = Rejected(record.line, record.name, values.reason, values.detail)
        elif mask and (outside := legend.strays(values)):
            strays.append(f"{mask.path} holds {abbreviated(outside)}")
            rows[place] = Rejected(record.line, record.name, "mask value of no class", strays[-1])
        elif mask:
            record.members[segmentation_maps.CLASS_MEMBER] = mask
    if strays:
        console.warn(
            f"Masks with a value of no class: {abbreviated(strays)}. "
            f"See {option('classnames')}, {option('ignore')}."
        )
    return replace(source, rows=iter(rows), legend=legend.text())


def _values(job: MaskJob) -> list[int] | BadSample:
    image, mask = job
    try:
        if mask is None:
            raise BadSample("missing mask")
        picture = Picture(image if isinstance(image, bytes) else image.read())
        return values_in(segmentation_maps.decode_for(picture, mask.read()))
    except BadSample as problem:
        return problem

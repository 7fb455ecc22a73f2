"""Small OpenDRIVE maps, written by hand so that they can be odd or broken. Coordinates are OpenDRIVE's."""

SOLID = '<roadMark sOffset="0" type="solid"/>'


def lane(number, width=3.5, growth=0.0, kind="driving", link="", records=SOLID):
    return (
        f'<lane id="{number}" type="{kind}"><link>{link}</link>'
        f'<width sOffset="0" a="{width}" b="{growth}" c="0" d="0"/>'
        f"{records}</lane>"
    )


def section(*lanes, s=0, centre_marks=""):
    left = "".join(each for each in lanes if '<lane id="-' not in each)
    right = "".join(each for each in lanes if '<lane id="-' in each)
    centre = f'<lane id="0" type="none">{centre_marks}</lane>'
    return f'<laneSection s="{s}"><left>{left}</left><center>{centre}</center><right>{right}</right></laneSection>'


TWO_WAY = section(lane(1), lane(-1))


def stop_sign(s):
    """For lane -1."""
    return (
        f'<signal s="{s}" t="-4" id="7" name="Stop" dynamic="no" orientation="+" country="DE" type="206" subtype="-1">'
        '<validity fromLane="-1" toLane="-1"/></signal>'
    )


def road(
    number=1,
    x=0,
    y=0,
    heading=0,
    length=300,
    shape="<line/>",
    lanes=TWO_WAY,
    z=0,
    slope=0,
    link="",
    extra="",
    signals="",
    records="",
):
    return (
        f'<road id="{number}" length="{length}" junction="-1" {extra}><link>{link}</link><planView>'
        f'<geometry s="0" x="{x}" y="{y}" hdg="{heading}" length="{length}">{shape}</geometry></planView>'
        f'<elevationProfile><elevation s="0" a="{z}" b="{slope}" c="0" d="0"/></elevationProfile>'
        f"<lanes>{lanes}</lanes><signals>{signals}</signals>{records}</road>"
    )


def town(*parts):
    return f'<?xml version="1.0"?>\n<OpenDRIVE>\n<header revMajor="1" revMinor="4"/>\n{"".join(parts)}\n</OpenDRIVE>\n'


def write(folder, *parts, name="map"):
    path = folder / f"{name}.xodr"
    path.write_text(town(*parts))
    return path

"""The symbols that a 64-bit object file needs from elsewhere. Code for Windows is ELF too."""

import struct

ELF_SYMBOL_TABLE = MACH_O_SYMBOL_TABLE = 2
MACH_O_TYPE_BITS = 0x0E


def undefined_symbols(code):
    read_table = {b"\x7fELF": _in_elf, b"\xcf\xfa\xed\xfe": _in_mach_o}[code[:4]]
    return [code[start : code.index(0, start)].decode() for start in read_table(code)]


def _in_elf(code):
    start, pitch, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + number * pitch) for number in range(count)]
    ((_, offset, size, names),) = (section for section in sections if section[0] == ELF_SYMBOL_TABLE)
    symbols = struct.iter_unpack("<I2xH16x", code[offset : offset + size])
    return [sections[names][1] + name for name, section in symbols if name and not section]


def _in_mach_o(code):
    command = 32
    while (header := struct.unpack_from("<II", code, command))[0] != MACH_O_SYMBOL_TABLE:
        command += header[1]
    offset, count, names = struct.unpack_from("<8xIII", code, command)
    symbols = struct.iter_unpack("<IB11x", code[offset : offset + 16 * count])
    return [names + name for name, kind in symbols if not kind & MACH_O_TYPE_BITS]

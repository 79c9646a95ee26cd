#set document(date: none)  // The same results give the same file.
#let sect = sym.inter
#set table(stroke: none, inset: 3.5pt, fill: (_, row) => if calc.odd(row) { luma(243) })
#show table: set text(size: 8pt)
#show table: set par(justify: false)
#show table.cell: set align(left)
#show table.cell.where(y: 0): strong
#show link: set text(rgb("#0b4f8a"))
#set figure(numbering: none)  // The captions hold their numbers, as in the HTML.
#show figure.caption: it => block(width: 100%, sticky: true, align(left, text(9pt, it.body)))
#show figure.where(kind: table): set block(breakable: true)
#show figure: it => context {  // A tall table breaks and a tall picture floats, so pages stay full.
  let height = measure(it, width: 18cm).height
  if it.kind == table { block(width: 100%, breakable: height > 6cm, it) }
  else if height > 10cm { place(auto, float: true, it) } else { it }
}
